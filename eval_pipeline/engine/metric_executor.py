"""Obtaining one judgement: from a rule, from a judge, or from an earlier evaluation."""

import asyncio
import contextlib
import functools
import logging
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from eval_pipeline.metrics import Metric, MetricError, Sample
from eval_pipeline.metrics.registry import ScoreValue
from eval_pipeline.model import Failure, Judge, Judgement, Score, StoreError, Suite, ToolCall
from eval_pipeline.model.events import AssistantMessage, Reasoning, ToolCalls
from eval_pipeline.model.result import SCORING_VERSION, SKIPPED
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.model.text import replace_surrogates
from eval_pipeline.runtime.background import IMPORT_EXECUTOR
from eval_pipeline.store.object_store import ObjectStore
from eval_pipeline.store.score_cache import ScoreCache
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.secrets import scrub_secrets
from eval_pipeline.transport.session import CallSession

if TYPE_CHECKING:
    from eval_pipeline.judges import Judges

log = logging.getLogger(__name__)

_METRIC_ERRORS = Exception, SystemExit  # caught for each judgement


def is_synchronous_rule(metric: Metric) -> bool:
    """Return whether `metric` makes no call and never suspends."""
    return not (metric.is_async or metric.judged)


def _require_fields(metric: Metric, sample: Sample) -> None:
    if sample.index is not None and (
        missing := sample.find_missing_fields(metric.get_required_fields(sample.check))
    ):
        raise MetricError(f"{sample.check.metric} needs {' and '.join(missing)}")


def execute_rule(
    metric: Metric,
    samples: Sequence[Sample],
    reference_index: int,
    validate_sample: Callable[[Metric, Sample], None] = _require_fields,
) -> list[Judgement]:
    """Score `samples` with a synchronous rule, dividing the elapsed time equally."""
    started_at = time.perf_counter()
    outcomes: list[Score | Failure]
    try:
        for sample in samples:
            validate_sample(metric, sample)
        scored = metric.batch(samples) if metric.batch else map(metric.function, samples)
        outcomes = [_convert_to_score(value) for value, _ in zip(scored, samples, strict=True)]
    except _METRIC_ERRORS as error:
        if len(samples) > 1:  # retry singly, so that only the faulty sample fails
            return [execute_rule(metric, [s], reference_index, validate_sample)[0] for s in samples]
        outcomes = [_convert_to_failure(error)]
    seconds = round((time.perf_counter() - started_at) / len(samples), 6)
    return [
        Judgement(
            s.transcript.id,
            s.turn_id,
            s.check.metric,
            outcome,
            None,
            reference_index,
            seconds,
            scoring_version=SCORING_VERSION,
        )
        for s, outcome in zip(samples, outcomes, strict=True)
    ]


@dataclass
class _SessionState:
    """The state that the executors of all chunks in one `CallSession` share."""

    load_futures: dict[str, asyncio.Future[None]] = field(default_factory=dict)
    score_caches: dict[str, ScoreCache] = field(default_factory=dict)
    in_flight: dict[str, asyncio.Event] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)


_session_states = weakref.WeakKeyDictionary[CallSession, _SessionState]()


class MetricExecutor:
    """Runs metric functions. An exception in one becomes the failure of its judgement."""

    def __init__(
        self, suite: Suite, calls: CallSession, files: ObjectStore, exit_stack: contextlib.ExitStack
    ) -> None:
        self._suite, self._calls, self._files, self._exit_stack = suite, calls, files, exit_stack
        state = _session_states.setdefault(calls, _SessionState())
        self._load_futures, self._score_caches = state.load_futures, state.score_caches
        self._in_flight, self._versions = state.in_flight, state.versions
        self._flushed_metric_ids: set[str] = set()

    def start_loading(self, metric: Metric, id: str) -> asyncio.Future[None]:
        """Start the metric's slow imports and open its score cache. Idempotent."""
        if id not in self._load_futures:
            if metric.judged and metric.version:
                self._score_caches[id] = ScoreCache(self._files, self._suite.platform, id)
                # IMPORT_EXECUTOR is serial, so the cache is never closed while it is being opened.
                self._calls.exit_stack.callback(
                    IMPORT_EXECUTOR.submit, self._score_caches[id].close
                )
            loop = asyncio.get_running_loop()
            self._load_futures[id] = loop.run_in_executor(
                IMPORT_EXECUTOR, self._load_metric, metric, id
            )
        if id in self._score_caches and id not in self._flushed_metric_ids:
            self._flushed_metric_ids.add(id)
            self._exit_stack.enter_context(self._score_caches[id].flush_in_background())
        return self._load_futures[id]

    async def wait_until_loaded(self, metric: Metric, id: str) -> None:
        """Wait for `start_loading`. If loading fails, so does each judgement of the metric."""
        if not (future := self.start_loading(metric, id)).done():
            await asyncio.wait([future])

    def execute_batch(
        self, metric: Metric, samples: Sequence[Sample], reference_index: int
    ) -> list[Judgement]:
        """Call `execute_rule` for a loaded rule. If loading failed, so does each judgement."""
        return execute_rule(metric, samples, reference_index, self._validate_sample)

    async def execute_metric(
        self, metric: Metric, sample: Sample, reference_index: int, judge: Judge | None
    ) -> Judgement:
        """Score `sample` with a loaded metric, or reuse the cached score of identical inputs."""
        if is_synchronous_rule(metric):
            return self.execute_batch(metric, [sample], reference_index)[0]
        id = sample.check.metric
        build_judgement = functools.partial(
            Judgement,
            sample.transcript.id,
            sample.turn_id,
            id,
            judge=judge.id if judge else None,
            reference=reference_index,
            scoring_version=SCORING_VERSION,
        )
        score_cache = self._score_caches.get(id)
        started_at, session, cache_key = time.perf_counter(), None, None
        try:
            self._validate_sample(metric, sample)
            if judge and score_cache:
                fingerprint = self._compute_fingerprint(metric, sample, judge)
                # Identical inputs are judged once, so that a rerun reuses the same score.
                while finished := self._in_flight.get(fingerprint):
                    await finished.wait()
                if cached_score := score_cache.get_score(fingerprint):
                    return build_judgement(cached_score, reused=True)
                if self._suite.controls.keep_judgements:
                    cache_key, self._in_flight[fingerprint] = fingerprint, asyncio.Event()
            if judge:
                session = self._judges.create_session(judge)
                if cache_key and score_cache:
                    session.memory = score_cache.get_score, score_cache.add_score
                sample = replace(sample, session=session)
            scored = metric.function(sample)
            if metric.is_async:
                scored = await cast(Awaitable[ScoreValue], scored)
            outcome: Score | Failure = _convert_to_score(scored)
        except _METRIC_ERRORS as error:
            outcome = _convert_to_failure(error)
        finally:
            if cache_key:
                self._in_flight.pop(cache_key).set()
        if cache_key and isinstance(outcome, Score):
            self._score_caches[id].add_score(cache_key, outcome)
        judgement = build_judgement(outcome, seconds=round(time.perf_counter() - started_at, 6))
        if session is None:
            return judgement
        await session.wait_for_calls()  # a failed call can leave other paid calls in flight
        return replace(
            judgement,
            usage=session.usage,
            embedding_tokens=session.embedding_tokens,
            cost=session.cost,
        )

    def _validate_sample(self, metric: Metric, sample: Sample) -> None:
        id = sample.check.metric
        if id in self._load_futures:
            self._load_futures[id].result()
        _require_fields(metric, sample)

    @functools.cached_property
    def _judges(self) -> Judges:
        from eval_pipeline.judges import Judges

        return Judges(self._suite.panel, self._calls)

    def _load_metric(self, metric: Metric, id: str) -> None:
        if metric.prepare:
            metric.prepare()
        if metric.judged:
            from eval_pipeline.judges import prepare_judges

            panel = self._suite.panel
            prepare_judges(panel.get_judges(id), panel.embedding if metric.embeds else None)
        if id in self._score_caches:
            version = metric.version
            self._versions[id] = version() if callable(version) else str(version)
            if self._suite.controls.reuse_judgements:
                try:
                    self._score_caches[id].open_stored_scores()
                except StoreError as error:
                    log.warning("earlier judgements cannot be reused: %s", error)

    def _compute_fingerprint(self, metric: Metric, sample: Sample, judge: Judge) -> str:
        exchanges = [
            (
                [turn.query, turn.attachments, turn.expected],
                turn.supplied and turn.supplied.contexts,
                [reply.text, reply.contexts, _strip_call_ids(reply.tool_calls), reply.details],
                *filter(None, [reply.refusal_signal]),
            )
            for turn, reply in sample.exchanges
        ]
        # A turn's metric may read the turns before it, too.
        earlier_turns = zip(
            sample.case.turns[: sample.index or 0], sample.transcript.replies, strict=False
        )
        return compute_digest(
            [
                sample.check.metric,
                self._versions[sample.check.metric],
                {key: value for key, value in sample.check.options.items() if key != "description"},
                [sample.index is None, sample.reference, exchanges, sample.case.metadata],
                [(turn.query, reply.text) for turn, reply in earlier_turns],
                self._judges.get_identity(judge, metric.embeds),
                *_get_conversation_inputs(sample),
                *_get_earlier_actions(metric, sample),
                *_get_rule_scores(metric, sample),
            ]
        )


def _get_earlier_actions(metric: Metric, sample: Sample) -> list[object]:
    """Return the cache-key parts for earlier turns' calls and contexts, which a rubric sees."""
    if metric.id not in ("custom:rubric", "custom:weighted"):
        return []
    replies = sample.transcript.replies[: sample.index or 0]
    return [(_strip_call_ids(reply.tool_calls), reply.contexts) for reply in replies]


def _get_rule_scores(metric: Metric, sample: Sample) -> Sequence[Score]:
    """Return the cache-key parts for weighted rules, which may read latency, cost or reasoning."""
    if metric.id != "custom:weighted":
        return ()
    from eval_pipeline.metrics.weighted import list_rule_scores

    return list_rule_scores(sample)


def _get_conversation_inputs(sample: Sample) -> list[object]:
    """Return the cache-key parts for events, history and state; none if `sample` has none."""
    replies = sample.transcript.replies
    states = [reply.state for reply in replies]
    if not (
        any(reply.events or reply.state is not None for reply in replies)
        or any(turn.history for turn in sample.case.turns)
    ):
        return []
    events = [
        _strip_call_ids((event.calls,))
        if isinstance(event, ToolCalls)
        else replace(event, latency=None, raw_text="")
        if isinstance(event, AssistantMessage)
        else event
        for event in sample.events
        if not isinstance(event, Reasoning)
    ]
    return [events, states, sample.case.simulation, sample.reply.end_reason]


def _strip_call_ids(sequences: Sequence[Sequence[ToolCall]] | None) -> object:
    """Omit the ids and times of tool calls, which differ between otherwise identical replies."""
    return sequences and [
        [ToolCall(call.name, call.arguments, call.result, call.error) for call in calls]
        for calls in sequences
    ]


def _convert_to_score(scored: object) -> Score:
    if isinstance(scored, Score):
        return Score(float(scored.value), replace_surrogates(str(scored.reason)))
    if isinstance(scored, str) or not hasattr(scored, "__float__"):
        raise MetricError(f"the metric returned {type(scored).__name__}, not a score")
    return Score(float(scored))


def _convert_to_failure(error: BaseException) -> Failure:
    """The failure is never `unusable`, because the agent did not cause it."""
    if isinstance(error, CallError):
        return Failure(error.failure.kind, error.failure.message)
    if isinstance(error, MetricError):
        return Failure(
            SKIPPED if error.skip else "Metric", replace_surrogates(scrub_secrets(str(error)))
        )
    log.debug("a metric failed:\n%s", scrub_secrets("".join(traceback.format_exception(error))))
    return Failure("Metric", replace_surrogates(scrub_secrets(f"{type(error).__name__}: {error}")))
