"""Assigns refusal checks to the judges that the user configured."""

from msgspec.structs import replace

from eval_pipeline.metrics.refusal import REFUSAL
from eval_pipeline.model import Panel, Suite


def assign_refusal_judges(suite: Suite, panel: Panel) -> Suite:
    """Return `suite` with `panel` deciding its refusal checks.

    `panel` must not be an implicit default. If it has no judges, or `suite` has no refusal check,
    `suite` is returned unchanged.
    """
    if not panel.judges or REFUSAL not in suite.get_metric_ids():
        return suite
    return replace(suite, panel=replace(panel, judged_variants=(REFUSAL,)))
