"""Render Lightspeed's four graphs, without pyplot, so no window or global figure is created."""

import functools
import io
from collections.abc import Callable, Iterable

import noto_cjk_sans_jp_regular
import numpy
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eval_pipeline.exports.summary import STATUSES, Summary
from eval_pipeline.model import Json
from eval_pipeline.model.text import sanitize_line

COLOURS = dict(zip(STATUSES, ("#2e8b57", "#d1495b", "#edae49", "#9aa0a6"), strict=True))
MAX_HEATMAP_ROWS = 50  # the labels of more rows would overlap
MAX_LABEL_LENGTH = 48
MAX_ANNOTATED_CELLS = 400
_SCORE_BAND_COLOURS = "#d1495b", "#edae49", "#b5cc6a", "#2e8b57"
_FONT_FAMILIES = ["DejaVu Sans", "Noto Sans CJK JP"]
_LABEL_STYLE: Json = {"parse_math": False, "fontfamily": _FONT_FAMILIES}


def render_graph(name: str, summary: Summary, settings: Json) -> bytes | None:
    """Return the graph `name` as a PNG image, or None if it has no data."""
    figure = Figure(figsize=settings["figsize"], dpi=settings["dpi"], layout="constrained")
    if not _GRAPHS[name](figure.add_subplot(), summary):
        return None
    image = io.BytesIO()
    figure.savefig(image, format="png", pil_kwargs={"compress_level": 3})
    return image.getvalue()


def _draw_pass_rates(axes: Axes, summary: Summary) -> bool:
    tallies = summary.statistics["by_metric"]
    positions = range(len(tallies))
    bars = axes.barh(
        positions, [t["pass_rate"] for t in tallies.values()], 0.6, color=COLOURS["PASS"]
    )
    counts = [
        f"{tally['pass_rate']:.1f}%\n"
        + ", ".join(f"{n} {s.lower()}" for s in STATUSES if (n := tally[s.lower()]))
        for tally in tallies.values()
    ]
    axes.bar_label(bars, counts, padding=6)
    axes.set_yticks(positions, _format_labels(tallies), **_LABEL_STYLE)
    axes.set(title="Pass rate by metric", xlabel="Pass rate (%)", ylabel="Metric", xlim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    return True


def _draw_score_distribution(axes: Axes, summary: Summary) -> bool:
    groups = summary.metric_groups
    scores = {id: numpy.asarray(groups[id].scores) for id in sorted(groups) if groups[id].scores}
    if not scores:
        return False
    for quarter, colour in enumerate(_SCORE_BAND_COLOURS):
        axes.axvspan(quarter / 4, (quarter + 1) / 4, color=colour, alpha=0.15, linewidth=0)
    axes.boxplot(
        list(scores.values()),
        orientation="horizontal",
        patch_artist=True,
        boxprops={"facecolor": "white"},
        medianprops={"color": "black", "linewidth": 2},
    )
    axes.set_yticks(range(1, len(scores) + 1), _format_labels(scores), **_LABEL_STYLE)
    axes.set(title="Scores by metric", xlabel="Score", ylabel="Metric", xlim=(-0.02, 1.02))
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.invert_yaxis()
    return True


def _draw_status_breakdown(axes: Axes, summary: Summary) -> bool:
    overall = summary.statistics["overall"]
    statuses = [status for status in STATUSES if overall[status]]
    labels = [f"{s}: {overall[s]:,} ({overall[f'{s.lower()}_rate']:.1f}%)" for s in statuses]
    colours = [COLOURS[status] for status in statuses]
    axes.pie([overall[s] for s in statuses], colors=colours, startangle=90, counterclock=False)
    axes.legend(labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    axes.set_title("Results by status")
    return True


def _draw_conversation_heatmap(axes: Axes, summary: Summary) -> bool:
    cases = list(summary.case_tallies)
    if len(cases) < 2:
        return False
    metrics = sorted(summary.metric_groups)
    rates = numpy.full((len(cases), len(metrics)), numpy.nan)
    for column, id in enumerate(metrics):
        case_indexes = numpy.asarray(summary.case_indexes[id])
        is_pass = numpy.asarray(summary.metric_groups[id].status_codes) == STATUSES.index("PASS")
        totals = numpy.bincount(case_indexes, minlength=len(cases))
        passes = numpy.bincount(case_indexes[is_pass], minlength=len(cases))
        numpy.divide(100 * passes, totals, out=rates[:, column], where=totals > 0)
    title, case_count = "Pass rate by conversation and metric", len(cases)
    if case_count > MAX_HEATMAP_ROWS:
        mean_rates = numpy.nanmean(rates, axis=1)
        row_indexes = numpy.argsort(mean_rates, kind="stable")[:MAX_HEATMAP_ROWS]
        cases, rates = [cases[index] for index in row_indexes], rates[row_indexes]
        title += (
            f"\nThe lowest {MAX_HEATMAP_ROWS} of {case_count:,} conversations; "
            f"{numpy.count_nonzero(mean_rates < 100):,} are below 100%"
        )
    image = axes.imshow(rates, "RdYlGn", aspect="auto", interpolation="nearest", vmin=0, vmax=100)
    axes.figure.colorbar(image, ax=axes, label="Pass rate (%)")
    font_size = min(10, 0.6 * 72 * axes.figure.bbox.height / axes.figure.dpi / len(cases))
    axes.set_yticks(range(len(cases)), _format_labels(cases), fontsize=font_size, **_LABEL_STYLE)
    axes.set_xticks(
        range(len(metrics)), _format_labels(metrics), rotation=30, ha="right", **_LABEL_STYLE
    )
    axes.set(title=title, xlabel="Metric", ylabel="Conversation")
    if rates.size <= MAX_ANNOTATED_CELLS:
        for (row_index, column), rate in numpy.ndenumerate(rates):
            if not numpy.isnan(rate):
                text_colour = "black" if 20 < rate < 80 else "white"
                axes.text(
                    column,
                    row_index,
                    _format_percentage(rate),
                    ha="center",
                    va="center",
                    color=text_colour,
                    fontsize=font_size,
                )
    return True


def _format_labels(names: Iterable[str]) -> list[str]:
    """Shorten `names` in the middle, and escape each character that would be drawn as a box."""
    codes, half = _load_fonts(), MAX_LABEL_LENGTH // 2
    labels = []
    for name in map(sanitize_line, names):
        label = "".join(c if ord(c) in codes else ascii(c)[1:-1] for c in name)
        is_long = len(label) > MAX_LABEL_LENGTH
        labels.append(f"{label[: half - 1]}…{label[-half:]}" if is_long else label)
    return labels


def _format_percentage(percentage: float) -> str:
    """Round to a whole number, which is 0 or 100 only if `percentage` is."""
    return f"{min(max(percentage, 1), 99) if 0 < percentage < 100 else percentage:.0f}"


@functools.cache
def _load_fonts() -> frozenset[int]:
    """Register the CJK font with Matplotlib, and return the code points of `_FONT_FAMILIES`."""
    font_manager.fontManager.addfont(str(noto_cjk_sans_jp_regular.FONT_PATH))
    paths = [font_manager.findfont(font_manager.FontProperties(family=[f])) for f in _FONT_FAMILIES]
    return frozenset(code for path in paths for code in font_manager.get_font(path).get_charmap())


_GRAPHS: dict[str, Callable[[Axes, Summary], bool]] = {
    "pass_rates": _draw_pass_rates,
    "score_distribution": _draw_score_distribution,
    "status_breakdown": _draw_status_breakdown,
    "conversation_heatmap": _draw_conversation_heatmap,
}
