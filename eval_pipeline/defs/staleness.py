"""Whether a stored evaluation still describes the suite as it is configured now."""

import msgspec
from msgspec.structs import replace

from eval_pipeline.defs.source import LoadedSuite
from eval_pipeline.engine.agent_sources import find_changed_sources
from eval_pipeline.engine.rescore import apply_scoring_settings
from eval_pipeline.model import Panel, Suite
from eval_pipeline.model.chunked_cases import CaseHasher
from eval_pipeline.model.evaluation import CANDIDATE_LABEL, get_original_id
from eval_pipeline.model.statistics import LAST_PASSED
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.store import Record
from eval_pipeline.store.record import load_record
from eval_pipeline.store.store import LAST, is_abbreviation


def has_scoring_changed(stored: Suite, current: Suite) -> bool:
    """Return whether rescoring `stored` under `current` could give another verdict."""
    rescored = replace(
        apply_scoring_settings(stored, current),
        baseline=stored.baseline,
        controls=stored.controls,
        outputs=stored.outputs,
        simulator=stored.simulator,  # compared with the agents
    )
    # `rescored` has the current `baseline_directory`, which the digests below compare.
    if not (current.baseline_directory or _is_same_baseline(stored.baseline, current.baseline)):
        return True
    old_settings, new_settings = (
        compute_digest(_normalize_types(replace(suite, cases=()))) for suite in (stored, rescored)
    )
    return old_settings != new_settings or _have_cases_changed(stored, rescored)


def find_stale_reason(record: Record, current: LoadedSuite) -> str | None:
    """Return why a pass of `record` does not apply to the `current` suite, or None if it does."""
    # A revision has different labels, so read those of the original evaluation.
    original = load_record(record.files, get_original_id(record.id)) or record
    labels = original.evaluation.labels
    if CANDIDATE_LABEL in labels:
        return "its replies came from a candidate endpoint and not from the suite's agents"
    if record.verdict and record.verdict.labels and record.verdict.labels.changed_to_pass:
        return "human labels changed results to pass, which opens no gate; evaluate the suite"
    if _have_agents_changed(record.suite, current) or find_changed_sources(record):
        return "the agents have changed since its replies were collected; evaluate the suite"
    if current.deployment not in (None, labels.get("deployed")):
        return "the deployment has changed since its replies were collected; evaluate the suite"
    if has_scoring_changed(record.suite, current.suite):
        return "the suite has changed since it was scored; materialize score again"
    return None


def _have_cases_changed(stored: Suite, rescored: Suite) -> bool:
    """The suites have equal settings. Either may be chunked, and their chunks may differ."""
    if stored.cases is rescored.cases:
        return False
    if stored.compute_fingerprint() == rescored.compute_fingerprint():
        return False
    return _hash_normalized_cases(stored) != _hash_normalized_cases(rescored)


def _hash_normalized_cases(suite: Suite) -> str:
    hasher = CaseHasher()
    for chunk in suite.iter_chunks():
        hasher.add_cases(_normalize_types(chunk).cases)
    return hasher.compute_digest([None])


def _have_agents_changed(stored: Suite, current: LoadedSuite) -> bool:
    """Compare every fingerprinted setting that a rescore cannot apply, including `repeats`."""
    old_simulator, new_simulator = map(_compute_simulator_digest, (stored, current.suite))
    if old_simulator and new_simulator and old_simulator != new_simulator:
        return True
    rescored = apply_scoring_settings(stored, current.suite)
    suites = [_normalize_types(replace(suite, cases=())) for suite in (rescored, current.suite)]
    if not current.has_stable_urls:
        suites = [
            replace(suite, agents=tuple(replace(agent, endpoint=None) for agent in suite.agents))
            for suite in suites
        ]
    return suites[0].compute_fingerprint() != suites[1].compute_fingerprint()


def _compute_simulator_digest(suite: Suite) -> str | None:
    """Return a digest of the settings that a judge's fingerprint has, or None without one."""
    if not (simulator := suite.get_simulator()):
        return None
    return _normalize_types(Suite("", (), (), panel=Panel((simulator,)))).compute_fingerprint()


def _normalize_types(suite: Suite) -> Suite:
    """Return `suite` as the store would read it back: a `timeout` of 300 becomes 300.0."""
    return msgspec.json.decode(msgspec.json.encode(suite), type=Suite)


def _is_same_baseline(stored: str | None, configured: str | None) -> bool:
    """`stored` is the evaluation id that an alias or abbreviation was resolved to."""
    if stored is None or configured is None:
        return stored == configured
    return configured in (LAST, LAST_PASSED) or is_abbreviation(configured, stored)
