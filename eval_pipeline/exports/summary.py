"""Build Lightspeed's `*_summary.json` and `*_quality_report.json`."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, get_args

import msgspec

from eval_pipeline.exports.json_stream import JsonContainerEncoder
from eval_pipeline.exports.rows import ROW_BATCH_SIZE, Conversation, Row
from eval_pipeline.exports.summary_statistics import (
    bootstrap_mean,
    compute_percentiles,
    compute_statistics,
    compute_timing_statistics,
)
from eval_pipeline.model import Json, Reply, Status, Suite
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.reports.masking import Mask
from eval_pipeline.transport.secrets import mask_references

STATUSES: tuple[Status, ...] = get_args(Status)
STREAMING_FIELDS = "time_to_first_token", "streaming_duration", "tokens_per_second"
_TALLY_KEYS = *(s.lower() for s in STATUSES), *(f"{s.lower()}_rate" for s in STATUSES)
_RESULT_KEYS = (
    "conversation_group_id tag turn_id metric_identifier result score threshold execution_time "
    "evaluation_latency judge_llm_input_tokens judge_llm_output_tokens judge_scores "
    "time_to_first_token streaming_duration agent_latency tokens_per_second"
)
_Result: Any = msgspec.defstruct("Result", _RESULT_KEYS.split(), gc=False)
_result_values = itemgetter(*map(Row._fields.index, _Result.__struct_fields__))


_STATUS_CODES = {status: code for code, status in enumerate(STATUSES)}
_BY_CONVERSATION = b'\n    "by_conversation": '


class RowGroup:
    """The status codes (indexes into `STATUSES`) and the scores of a group of rows."""

    __slots__ = "scores", "status_codes"

    def __init__(self) -> None:
        self.status_codes, self.scores = bytearray(), array("d")


class Summary:
    """The statistics of one run, accumulated in compact arrays. Rates are percentages of all rows.

    Add all conversations before reading `statistics`.
    """

    def __init__(self, suite: Suite, entry: Json, at: datetime, mask: Mask) -> None:
        self._suite, self._sections, self._mask = suite, entry["summary_config_sections"], mask
        self.created_at = at.replace(tzinfo=None)
        self.row_count = 0
        self.case_tallies: dict[str, Json] = {}  # in case order; equal tallies are one object
        self.metric_groups = defaultdict[str, RowGroup](RowGroup)
        # For each row of a metric, the index of its case in `case_tallies`.
        self.case_indexes = defaultdict[str, array[int]](lambda: array("I"))
        self._tag_groups = defaultdict[str, RowGroup](RowGroup)
        self._timings = {name: array("d") for name in ("latency", *STREAMING_FIELDS)}
        self._input_counts, self._output_counts = array("d"), array("d")
        self._api_input = self._api_output = 0
        self._judge_input = self._judge_output = self._embedding_tokens = 0
        self._results_encoder = JsonContainerEncoder(b"[]", depth=1)

    def add_conversations(self, conversations: Iterable[Conversation]) -> None:
        for report, rows in conversations:
            case_index, status_codes, scores = len(self.case_tallies), bytearray(), []
            for row in rows:
                group, code = self.metric_groups[row.metric_identifier], _STATUS_CODES[row.result]
                group.status_codes.append(code)
                status_codes.append(code)
                self.case_indexes[row.metric_identifier].append(case_index)
                if (score := row.score) is not None:
                    group.scores.append(score)
                    scores.append(score)
                self._judge_input += row.judge_llm_input_tokens
                self._judge_output += row.judge_llm_output_tokens
                self._embedding_tokens += row.embedding_tokens
            self.row_count += len(rows)
            self.case_tallies[report.case.id] = _count_statuses(status_codes)
            for tag in set(report.case.tags):
                self._tag_groups[tag].status_codes += status_codes
                self._tag_groups[tag].scores.extend(scores)
            for reply in report.replies:
                self._add_reply(reply)

    def _add_reply(self, reply: Reply) -> None:
        if reply.latency:
            self._timings["latency"].append(reply.latency)
        for name in STREAMING_FIELDS:
            if (value := getattr(reply, name)) is not None:
                self._timings[name].append(value)
        if usage := reply.usage:
            self._input_counts.append(usage.prompt)
            self._output_counts.append(usage.output)
            self._api_input += usage.prompt
            self._api_output += usage.output

    @cached_property
    def statistics(self) -> Json:
        """The document's `summary_stats`, with `by_conversation` left empty."""
        statistics = {
            "overall": self._compute_overall(),
            "by_metric": _summarize_groups(self.metric_groups),
            "by_conversation": {},
            "by_tag": _summarize_groups(self._tag_groups),
        }
        if latencies := self._timings["latency"]:
            statistics["agent_latency_stats"] = compute_timing_statistics(latencies)
        if any(self._timings[name] for name in STREAMING_FIELDS):
            statistics["streaming_performance"] = {
                name: compute_timing_statistics(self._timings[name]) for name in STREAMING_FIELDS
            }
        return statistics

    def iter_case_tallies(self) -> Iterator[tuple[str, Json]]:
        """Yield the entries of `by_conversation`, sorted by case id."""
        return ((id, self.case_tallies[id]) for id in sorted(self.case_tallies))

    @cached_property
    def configuration(self) -> Json:
        configuration, sections = self._suite.outputs.get("configuration", {}), {}
        for name in self._sections:
            section = configuration.get(name)
            if isinstance(section, dict):
                section = {key: value for key, value in section.items() if key != "cache_dir"}
            sections[name] = section
        return self._mask.value(dict(mask_references(sections)))

    def encode_results(self, rows: Iterable[Row]) -> bytes:
        """Return the next part of the document's `results`."""
        return self._results_encoder.encode_batch(list(map(_build_result, rows)))

    def iter_document_parts(self, encoded_results: Iterable[bytes]) -> Iterator[bytes]:
        """Yield `*_summary.json`, given everything that `encode_results` has returned."""
        document = {
            "timestamp": self.created_at,
            "total_evaluations": self.row_count,
            "summary_stats": self.statistics,
            "configuration": self.configuration,
            "results": [],
        }
        head, _, rest = encode_pretty_json(document).partition(_BY_CONVERSATION + b"{}")
        middle, _, tail = rest.rpartition(b"[]")
        yield head + _BY_CONVERSATION
        encoder = JsonContainerEncoder(b"{}", depth=2)
        for batch in itertools.batched(self.iter_case_tallies(), ROW_BATCH_SIZE, strict=False):
            yield encoder.encode_batch(dict(batch))
        yield encoder.encode_end() + middle
        yield from encoded_results
        yield self._results_encoder.encode_end() + tail

    def build_quality_report(self) -> Json | None:
        """Return the quality report, or None if no metric in `quality_score` has a score."""
        metric_ids = (self._suite.outputs.get("quality_score") or {}).get("metrics", ())
        means = {
            id: {"mean": scores["mean"], "count": scores["count"]}
            for id, tally in self.statistics["by_metric"].items()
            if (scores := tally["score_statistics"])["count"]
        }
        if not (total := sum(means[id]["count"] for id in metric_ids if id in means)):
            return None
        weighted = {
            id: means[id] | {"weight": means[id]["count"] / total}
            for id in metric_ids
            if id in means
        }
        tokens = {
            "input": _compute_token_percentiles(self._input_counts),
            "output": _compute_token_percentiles(self._output_counts),
        }
        return {
            "timestamp": self.created_at,
            "quality_score": sum(entry["weight"] * entry["mean"] for entry in weighted.values()),
            "quality_metrics": weighted,
            "extra_metrics": {id: entry for id, entry in means.items() if id not in weighted},
            "agent_latency_stats": self.statistics.get("agent_latency_stats"),
            "agent_token_stats": tokens if any(tokens.values()) else None,
            "warnings": [
                f"{id} has no score, so it is left out" for id in metric_ids if id not in means
            ],
        }

    def _compute_overall(self) -> Json:
        groups = self.metric_groups.values()
        tally = _count_statuses(bytearray().join(group.status_codes for group in groups))
        judge_input, judge_output = self._judge_input, self._judge_output
        api_input, api_output = self._api_input, self._api_output
        return {
            "TOTAL": self.row_count,
            **{key if key.endswith("_rate") else key.upper(): n for key, n in tally.items()},
            "total_judge_llm_input_tokens": judge_input,
            "total_judge_llm_output_tokens": judge_output,
            "total_judge_llm_tokens": judge_input + judge_output,
            "total_embedding_tokens": self._embedding_tokens,
            "total_api_input_tokens": api_input,
            "total_api_output_tokens": api_output,
            "total_api_tokens": api_input + api_output,
            "total_tokens": judge_input + judge_output + api_input + api_output,
        }


def _count_statuses(status_codes: bytearray) -> Json:
    return _add_rates(*map(status_codes.count, range(len(STATUSES))))


@lru_cache(4096)  # most conversations have the same counts
def _add_rates(*counts: int) -> Json:
    rates = [100 * count / sum(counts) for count in counts]
    return dict(zip(_TALLY_KEYS, [*counts, *rates], strict=True))


def _summarize_groups(groups: Mapping[str, RowGroup]) -> Json:
    tallies = {}
    for name in sorted(groups):
        scores, status_codes = groups[name].scores, groups[name].status_codes
        statistics = compute_statistics(scores) | {"confidence_interval": bootstrap_mean(scores)}
        tallies[name] = _count_statuses(status_codes) | {"score_statistics": statistics}
    return tallies


def _compute_token_percentiles(counts: Iterable[float]) -> Json | None:
    if not (nonzero_counts := [count for count in counts if count]):
        return None
    return dict(
        zip(("50%", "95%", "99%"), compute_percentiles(nonzero_counts, 50, 95, 99), strict=True)
    )


def _build_result(row: Row) -> object:
    result = _Result(*_result_values(row))
    result.tag = msgspec.Raw(row.tag)
    result.judge_scores = row.judge_scores and msgspec.Raw(row.judge_scores)
    return result
