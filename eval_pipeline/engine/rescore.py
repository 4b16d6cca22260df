"""Creating a revision that scores an evaluation's stored transcripts again."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from eval_pipeline.analysis.baseline import resolve_baseline, save_baseline_snapshot
from eval_pipeline.engine.chunk_layout import arrange_chunks
from eval_pipeline.engine.confirmation_log import copy_confirmation_trials
from eval_pipeline.engine.planner import Labels
from eval_pipeline.engine.preflight import validate_suite
from eval_pipeline.engine.revision_reader import RevisionReader, StoredCase
from eval_pipeline.model import Case, Failure, Judgement, Reply, Suite, Transcript, Trial
from eval_pipeline.model.labels import LABEL_REFERENCE, get_reviewed_content
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.store import ChunkRecord, Record, Store
from eval_pipeline.store.revisions import iter_revisions
from eval_pipeline.transport.prices import Prices

log = logging.getLogger(__name__)


def create_rescore(
    store: Store,
    record: Record,
    suite: Suite | None,
    origin: str,
    labels: Labels = None,
    metrics: Collection[str] | None = None,
) -> Record:
    """Return a revision with the transcripts of `record`, and the checks and judges of `suite`.

    With `metrics`, other metrics keep each judgement whose inputs are unchanged. A case whose
    queries no earlier revision sent has no transcript, and stays unknown. Raises InputError if
    the suite is invalid.
    """
    new = apply_scoring_settings(record.suite, suite or record.suite)
    new = resolve_baseline(store, new, origin, record)
    validate_suite(new, agents=False)
    new = arrange_chunks(new, collect=False)
    with contextlib.ExitStack() as stack:
        readers = [RevisionReader(revision, new, stack) for revision in iter_revisions(record)]
        get_rows = functools.partial(_iter_reusable_rows, readers, metrics)
        rescore = store.create_revision(record, new, get_rows, "rescore", origin, labels)
    save_baseline_snapshot(rescore, record)
    copy_confirmation_trials(record, rescore, _get_agent_inputs)
    return rescore


def apply_scoring_settings(old: Suite, new: Suite) -> Suite:
    """Return `old` with every setting of `new` that can be applied without calling an agent."""
    return replace(
        old,
        cases=new.cases,
        threshold=new.threshold,
        panel=new.panel,
        simulator=old.get_simulator(),  # the stored conversations are this model's
        prices=new.prices,
        baseline=new.baseline,
        baseline_directory=new.baseline_directory,
        margin=new.margin,
        max_regressions=new.max_regressions,
        tag_thresholds=new.tag_thresholds,
        omissions=new.omissions,
        controls=replace(new.controls, stop_early=False),
        environment=new.environment,
        outputs=new.outputs,
    )


def _iter_reusable_rows(
    readers: Sequence[RevisionReader], metrics: Collection[str] | None, chunk: ChunkRecord
) -> Iterator[Transcript | Judgement]:
    new, parent = chunk.suite, readers[0].revision
    prices, has_same_panel = Prices(new.prices), new.panel == parent.suite.panel
    stored = _find_transcripts(readers, chunk)
    for trial, agent, case in new.get_trials():
        if trial not in stored:
            continue
        transcript, stored_case, revision = stored[trial]
        judgements: Sequence[Judgement] = ()
        if (
            agent.driver == RECORDED_DRIVER and stored_case.case != case
        ):  # the case file supplies the replies
            transcript = _replace_recorded_replies(transcript, case)
        elif new.prices != revision.suite.prices:
            replies = [
                replace(reply, cost=prices.compute_cost(reply.usage, reply.model, agent.model))
                for reply in transcript.replies
            ]
            transcript = replace(transcript, replies=tuple(replies))
        elif metrics is not None and revision is parent and stored_case.case == case:
            judgements = stored_case.judgements
        yield transcript
        yield from _iter_valid_labels(stored[trial][0], stored_case, transcript, case)
        for judgement in judgements:
            if judgement.reference == LABEL_REFERENCE:
                continue
            is_reusable = judgement.transcript == transcript.id and judgement.metric not in (
                metrics or ()
            )
            if is_reusable and (judgement.judge is None or has_same_panel):
                yield judgement


def _iter_valid_labels(
    stored_transcript: Transcript, stored_case: StoredCase, transcript: Transcript, case: Case
) -> Iterator[Judgement]:
    """Yield the human labels of `stored_transcript` whose reply and criteria are unchanged."""
    for row in stored_case.judgements:
        if row.reference == LABEL_REFERENCE and row.transcript == stored_transcript.id:
            check = row.turn, row.metric
            reviewed = get_reviewed_content(stored_case.case, stored_transcript, *check)
            if reviewed == get_reviewed_content(case, transcript, *check):
                yield row
            else:
                message = "the human label of case %r for %s is dropped: its reply or check changed"
                log.warning(message, case.id, row.metric)


def _replace_recorded_replies(transcript: Transcript, case: Case) -> Transcript:
    replies: list[Reply] = []
    failure = None
    for turn in case.turns:
        reply = turn.get_recorded_reply(transcript.trial.repeat)
        if isinstance(reply, Failure):
            failure = reply
            break
        replies.append(reply)
        if (reply := reply.separate_reasoning()).is_reasoning_only:
            failure = reply.get_empty_failure()
            break
    return replace(transcript, replies=tuple(replies), failure=failure, skipped=None)


def _find_transcripts(
    readers: Sequence[RevisionReader], chunk: ChunkRecord
) -> dict[Trial, tuple[Transcript, StoredCase, Record]]:
    """Map each trial of `chunk` to its latest transcript, with its stored case and revision.

    A revision omits the transcripts of reworded and removed cases, so a trial that the first of
    `readers` lacks is looked up in the later ones, which read earlier revisions.
    """
    missing = {trial: case for trial, _, case in chunk.suite.get_trials()}
    stored = {}
    for reader in readers:
        for stored_case in reader.read_cases(chunk.index).values():
            for transcript in stored_case.transcripts:
                case = missing.get(transcript.trial)
                if case and _get_agent_inputs(stored_case.case) == _get_agent_inputs(case):
                    stored[transcript.trial] = transcript, stored_case, reader.revision
                    del missing[transcript.trial]
        if not missing:
            break
    return stored


def _get_agent_inputs(case: Case) -> object:
    return case.simulation, [
        (t.id, t.query, t.history, t.attachments, t.request_params, t.proposal_spec)
        for t in case.turns
    ]
