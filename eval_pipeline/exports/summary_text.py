"""Render Lightspeed's `*_summary.txt`."""

from collections.abc import Iterable, Iterator

from eval_pipeline.exports.summary import Summary
from eval_pipeline.model import Json
from eval_pipeline.model.text import encode_pretty_json, sanitize_line

_COUNT_FORMATS = (
    "Pass: {pass} ({pass_rate:.1f}%)",
    "Fail: {fail} ({fail_rate:.1f}%)",
    "Error: {error} ({error_rate:.1f}%)",
    "Skipped: {skipped} ({skipped_rate:.1f}%)",
)
_TOKEN_FORMATS = (
    "Judge LLM: {total_judge_llm_input_tokens:,} input, {total_judge_llm_output_tokens:,} output",
    "Embeddings: {total_embedding_tokens:,}",
    "Agent: {total_api_input_tokens:,} input, {total_api_output_tokens:,} output",
    "Judge and agent together: {total_tokens:,}",
)
_STATISTICS_FORMAT = (
    "Mean: {mean:.3f}, Median: {median:.3f}, Min: {min:.3f}, Max: {max:.3f}, Std: {std:.3f}"
)
_TIMING_FORMAT = _STATISTICS_FORMAT + ", P95: {p95:.3f}, P99: {p99:.3f}"


def iter_text_lines(summary: Summary) -> Iterator[bytes]:
    return (f"{line}\n".encode() for line in _iter_lines(summary))


def _iter_lines(summary: Summary) -> Iterator[str]:
    statistics = summary.statistics
    overall = {key.lower(): value for key, value in statistics["overall"].items()}
    yield f"Evaluation Summary\n{'=' * 18}\n"
    yield f"Generated: {summary.created_at:%Y-%m-%d %H:%M:%S}"
    yield f"Total Evaluations: {overall['total']}"
    yield _format_heading("Overall Statistics")
    yield "\n".join(_COUNT_FORMATS).format_map(overall)
    yield _format_heading("Token Usage")
    yield "\n".join(_TOKEN_FORMATS).format_map(overall)
    if latency := statistics.get("agent_latency_stats"):
        yield _format_heading("Agent Latency (seconds)")
        yield _TIMING_FORMAT.format_map(latency)
    if streaming := statistics.get("streaming_performance"):
        yield _format_heading("Streaming Performance")
        yield from (
            f"{n}:\n  {_TIMING_FORMAT.format_map(b)}" for n, b in streaming.items() if b["count"]
        )
    for heading, tallies in (
        ("By Metric", statistics["by_metric"].items()),
        ("By Conversation", summary.iter_case_tallies()),
        ("By Tag", statistics["by_tag"].items()),
    ):
        yield _format_heading(heading)
        yield from _iter_breakdown_lines(tallies)
    yield _format_heading("Configuration")
    yield from map(
        sanitize_line, encode_pretty_json(summary.configuration).decode().rstrip().split("\n")
    )


def _format_heading(title: str) -> str:
    return f"\n{title}:\n{'-' * (len(title) + 1)}"


def _iter_breakdown_lines(tallies: Iterable[tuple[str, Json]]) -> Iterator[str]:
    counts, formatted = "\n  ".join(_COUNT_FORMATS), dict[int, str]()
    for name, tally in tallies:
        if id(tally) not in formatted:  # equal tallies are one cached object
            formatted[id(tally)] = counts.format_map(tally)
        yield f"{sanitize_line(name)}:\n  {formatted[id(tally)]}"
        if (scores := tally.get("score_statistics")) and scores["count"]:
            yield f"  {_STATISTICS_FORMAT.format_map(scores)}"
