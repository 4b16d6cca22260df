"""Reads a table's judges and controls from `--judge` and the optional system config."""

from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.settings import Settings
from eval_pipeline.model import Controls, Endpoint, InputError, Judge, Panel, Suite

DEFAULT_EMBEDDING_MODEL = "text-embedding-3-large"  # promptfoo's, which its thresholds assume


def read_judges(judge_ids: Sequence[str], system: Document | None) -> Panel:
    """Return a panel of `judge_ids` (`PROVIDER/MODEL`), or else the panel of `system`.

    Raises:
        InputError: A judge id or `system` is invalid.
    """
    configured = Panel()
    if system:
        from eval_pipeline.formats.lightspeed import read_panel

        configured = read_panel(system)
    if not judge_ids:
        return configured
    judges = []
    for id in dict.fromkeys(judge_ids):
        provider, _, model = id.partition("/")
        if not (provider and model):
            raise InputError(f"--judge must be PROVIDER/MODEL, as in openai/gpt-6-luna, not {id!r}")
        judges.append(Judge(id, provider.lower(), model))
    return Panel(tuple(judges), "majority_vote", embedding=configured.embedding)


def assign_embedding(suite: Suite) -> Suite:
    """Return `suite` with OpenAI's embedding model, if `assert:similar` has no configured one.

    Raises:
        InputError: The model is needed, and no judge is OpenAI's.
    """
    needs_model = any(id.startswith("assert:similar") for id in suite.get_metric_ids())
    if suite.panel.embedding or not needs_model:
        return suite
    if all(judge.provider != "openai" for judge in suite.panel.judges):
        raise InputError(
            f"assert:similar needs an embedding model: pass --judge openai/MODEL to use "
            f"{DEFAULT_EMBEDDING_MODEL}, or --system-config with an `embedding` section"
        )
    endpoint = Endpoint("", DEFAULT_EMBEDDING_MODEL, timeout=300.0)
    embedding = Judge("embedding", "openai", DEFAULT_EMBEDDING_MODEL, endpoint)
    return suite.replace_settings(panel=replace(suite.panel, embedding=embedding))


def read_controls(settings: Settings, system: Document | None) -> Controls:
    controls = Controls(settings.concurrency, settings.max_cost)
    if system is None:
        return controls
    from eval_pipeline.formats.lightspeed.panel import apply_core_settings
    from eval_pipeline.formats.lightspeed.system import read_system

    return apply_core_settings(controls, read_system(system))
