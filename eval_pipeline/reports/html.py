"""Write `report.html`, a single file that loads no other resource.

The overview is rendered here, so it works without JavaScript. The script adds the case list.
"""

import base64
import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from eval_pipeline.model import Trial
from eval_pipeline.model.score_format import format_rate, format_score
from eval_pipeline.model.text import sanitize_line, truncate_text
from eval_pipeline.reports import formatting
from eval_pipeline.reports.breakdown import OutcomeCounter, build_tag_rows
from eval_pipeline.reports.html_cases import CaseList
from eval_pipeline.reports.html_charts import LatencyHistogram, compute_score_trend
from eval_pipeline.reports.html_review import ReviewData
from eval_pipeline.reports.overview import Overview
from eval_pipeline.reports.report import Report
from eval_pipeline.reports.score_change import load_score_change
from eval_pipeline.reports.template_cache import open_template_cache
from eval_pipeline.reports.trial_entry import TrialEntry
from eval_pipeline.stats.formatting import describe_corrected_rates, format_difference

_TEMPLATES = Path(__file__).with_name("templates")
_STYLES = "page.css", "overview.css", "cases.css", "conversation.css", "review.css", "earlier.css"
# They form one module. A file's top-level statements may use only the files before it.
_SCRIPTS = (
    "dom.js", "bidi.js", "search.js", "data.js", "titles.js", "results.js", "calls.js",
    "conversation.js", "diff.js", "earlier.js", "turn.js", "detail.js",
    "cases.js", "review.js", "navigation.js",
)  # fmt: skip
_DATA_PLACEHOLDER = b"<!-- data -->"


class HtmlWriter:
    def __init__(self, report: Report, file: IO[bytes], stack: ExitStack) -> None:
        self._report, self._file = report, file
        self._case_list = CaseList(report, stack)
        self._review = ReviewData(report)
        self._histogram = LatencyHistogram(report.verdict)
        self._tag_counter: OutcomeCounter[str] = Counter()

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        self._case_list.add_entries(entries)
        self._review.add_entries(entries)
        self._histogram.add_replies(reply for entry in entries for reply in entry.report.replies)
        self._tag_counter.update(
            (tag, entry.report.outcome)
            for entry in entries
            if entry.is_sampled and entry.report.case.tags
            for tag in set(entry.report.case.tags)
        )

    def finish_file(self, overview: Overview) -> None:
        report = self._report
        page = load_template().render(
            report=report,
            evaluation=report.evaluation,
            verdict=report.verdict,
            cases=overview.cases,
            previous=overview.previous,
            changes=overview.changes,
            overview=overview,
            causes=overview.causes,
            metrics=overview.metrics,
            agents=overview.agents,
            tags=build_tag_rows(self._tag_counter),
            score_change=load_score_change(report.record, report.verdict),
            trend=compute_score_trend(report),
            bins=self._histogram.compute_bins(),
            case_list=self._case_list,
            review=self._review,
        )
        # The case data is far larger than the page and already escaped as JSON, so it bypasses
        # the template.
        before, _, after = page.encode().partition(_DATA_PLACEHOLDER)
        self._file.write(before)
        for block in self._case_list.iter_data_blocks(overview.causes):
            self._file.writelines((b'<script type="application/json">', block, b"</script>\n"))
        earlier = self._case_list.encode_earlier_details()
        self._file.write(b'<script type="application/json" id="earlier">%b</script>\n' % earlier)
        self._file.write(after)


def create_environment() -> jinja2.Environment:
    """Return an environment that escapes every value and has the filters that pages share."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        bytecode_cache=open_template_cache(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # constant folding costs more than it saves in one render
    )
    environment.filters.update(
        one_line=_format_one_line,
        thousands="{:,}".format,
        isolate=_isolate_text,
        rate=format_rate,
        score=format_score,
        difference=format_difference,
        percent=lambda fraction: f"{100 * float(fraction):.2f}%",
    )
    return environment


@functools.cache
def load_template() -> jinja2.Template:
    style, script = concatenate_assets(_STYLES), concatenate_assets(_SCRIPTS)
    theme_script = concatenate_assets(("theme.js",))
    policy = (
        f"default-src 'none'; style-src {compute_csp_hash(style)}; "
        f"script-src {compute_csp_hash(theme_script)} {compute_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    template_globals = {
        "style": style,
        "script": script,
        "theme_script": theme_script,
        "make_trial": Trial,
        "describe_corrected_rates": describe_corrected_rates,
        "policy": policy,
        "formatting": formatting,
        "make_link": _make_link,
    }
    return create_environment().get_template("report.html.jinja", globals=template_globals)


def _format_one_line(text: str, max_length: int = formatting.MAX_NAME_LENGTH) -> str:
    return sanitize_line(truncate_text(text, max_length))


def _isolate_text(text: str, max_length: int = formatting.MAX_NAME_LENGTH) -> Markup:
    """Return `text` as one escaped line whose direction does not affect the text around it."""
    return Markup("<bdi>{}</bdi>").format(_format_one_line(text, max_length))


def _make_link(**filters: str | int | None) -> str:
    """Return the URL fragment that opens the case list with `filters` applied."""
    return "#" + urlencode({name: value for name, value in filters.items() if value is not None})


def concatenate_assets(names: tuple[str, ...]) -> str:
    """Return the contents of the files `names` in the templates directory."""
    return "\n".join((_TEMPLATES / name).read_text("utf-8") for name in names)


def compute_csp_hash(source: str) -> str:
    """Return the Content Security Policy source that allows the inline `source`."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
