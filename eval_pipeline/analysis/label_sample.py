"""Selection of judged replies for human labelling."""

from collections.abc import Sequence

from eval_pipeline.model import Json, Result
from eval_pipeline.model.conversation import split_exchanges
from eval_pipeline.model.verdict import group_by_trial
from eval_pipeline.reports.report import Report, TrialReport
from eval_pipeline.stats.agreement import get_judge_scores
from eval_pipeline.stats.random_sample import RandomSample
from eval_pipeline.stats.sampling import shuffle_by_hash
from eval_pipeline.store import Record

MAX_CELL_LENGTH = 30_000  # a spreadsheet's cell holds 32,767 characters


def select_results_to_label(record: Record, size: int) -> list[Result]:
    """Select `size` results, alternating an uncertain one, a random pass and a random failure.

    The random ones reveal a judge that is confidently wrong. The selection is returned shuffled.
    """
    judged = {
        _format_key(result): (_compute_certainty(result), result.judge_status == "PASS")
        for result in record.iter_results()
        if get_judge_scores(result)
    }
    shuffled = shuffle_by_hash(judged, 0)
    queues = [
        iter(sorted(shuffled, key=lambda key: judged[key][0])),
        (key for key in shuffled if judged[key][1]),
        (key for key in shuffled if not judged[key][1]),
    ]
    chosen: set[str] = set()
    while len(chosen) < min(size, len(judged)):
        for queue in queues:
            if len(chosen) < size and (key := next((k for k in queue if k not in chosen), None)):
                chosen.add(key)
    results = {key: r for r in record.iter_results() if (key := _format_key(r)) in chosen}
    return [results[key] for key in shuffle_by_hash(chosen, 1)]


def select_random_results(record: Record, size: int) -> list[Result]:
    """Select every judged result of the random sample of `size` cases for each agent."""
    sample = RandomSample[list[Result]](record.id, size)
    for chunk in record.iter_chunks():
        for results in group_by_trial(chunk.results).values():
            sample.add_trial(results, results)
    trials = (results for _, agent_trials in sample.iter_agents() for results in agent_trials)
    return [result for results in trials for result in results if result.judgements]


def build_sample_rows(report: Report, results: Sequence[Result]) -> list[Json]:
    """Return a masked row for each result, without the scores, which would bias the labels."""
    selected_trials = {result.trial for result in results}
    trials = {item.trial: item for item in report.iter_trials() if item.trial in selected_trials}
    return [
        {
            "case": result.trial.case,
            "metric": result.metric,
            "label": "",
            **_extract_texts(trials[result.trial], result),
            "turn": result.turn or "",
            "agent": result.trial.agent,
            "repeat": result.trial.repeat,
            "evaluation": report.evaluation.id,
        }
        for result in results
    ]


def _format_key(result: Result) -> str:
    return repr((result.trial, result.turn, result.metric))


def _compute_certainty(result: Result) -> tuple[bool, float]:
    """Return a sort key: judges' disagreements first, then scores near the threshold."""
    margins = [score - result.passing_score for score in get_judge_scores(result).values()]
    split = min(margins) < 0 <= max(margins)
    return not split, min(margins) - max(margins) if split else min(map(abs, margins))


def _extract_texts(trial_report: TrialReport, result: Result) -> dict[str, str]:
    """The turn that was judged, or the last one, with the conversation before it.

    In a simulated or recorded conversation, that turn is the last exchange.
    """
    exchanges = list(zip(trial_report.case.turns, trial_report.replies, strict=False))
    indexes = (n for n, (turn, _) in enumerate(exchanges) if turn.id == result.turn)
    index = next(indexes, len(exchanges) - 1)
    rubrics = [
        check.options.get("rubric")
        for n, check in trial_report.case.iter_checks()
        if (trial_report.case.get_turn_id(n), check.metric) == (result.turn, result.metric)
    ]
    turn, reply = exchanges[index]
    expected = *turn.expected.responses, turn.expected.intent, turn.expected.outcome, *rubrics
    *earlier, (query, last_reply) = split_exchanges(reply.events) or [(turn.query, reply)]
    history = [
        exchange
        for earlier_turn, earlier_reply in exchanges[:index]
        for exchange in [
            *split_exchanges(earlier_turn.history),
            (earlier_turn.query, earlier_reply),
        ]
    ]
    earlier = [*history, *split_exchanges(turn.history), *earlier]
    texts = {
        "query": [query],
        "response": [last_reply.text],
        "expected": [text for text in expected if text],
        "contexts": reply.contexts or (turn.supplied and turn.supplied.contexts) or (),
        "earlier turns": [f"User: {text}\nAgent: {answer.text}" for text, answer in earlier],
    }
    return {name: _truncate_cell("\n\n".join(parts)) for name, parts in texts.items()}


def _truncate_cell(text: str) -> str:
    return text if len(text) <= MAX_CELL_LENGTH else text[:MAX_CELL_LENGTH] + " [cut]"
