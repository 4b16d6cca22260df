"""The labels of the conversation heatmap."""

import warnings
from types import SimpleNamespace

from eval_pipeline.exports.summary import STATUSES


def test_heatmap_labels_every_failing_row_with_available_glyphs():
    from matplotlib.figure import Figure

    from eval_pipeline.exports import graphs

    failing = {7: "返品について", 61: "\u0e01", 119: f"{'long name ' * 10}end"}
    names = [failing.get(index, f"c{index}") for index in range(120)]
    codes = [STATUSES.index("FAIL" if index in failing else "PASS") for index in range(120)]
    summary = SimpleNamespace(
        case_tallies=dict.fromkeys(names),
        metric_groups={"keywords": SimpleNamespace(status_codes=codes)},
        case_indexes={"keywords": range(120)},
    )
    axes = Figure(figsize=(12, 8), dpi=20).add_subplot()
    assert graphs._draw_conversation_heatmap(axes, summary)
    japanese, thai, long_name, *others = axes.get_yticklabels()
    assert (japanese.get_text(), thai.get_text(), len(others)) == ("返品について", r"\u0e01", 47)
    assert long_name.get_text().endswith("name end")
    assert "The lowest 50 of 120 conversations; 3 are below 100%" in axes.get_title()
    with warnings.catch_warnings(action="error"):  # Matplotlib warns of each missing glyph
        assert japanese.get_window_extent().width > 0
