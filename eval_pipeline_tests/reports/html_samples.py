"""Evaluations whose pages have conversations, several agents, and text in several scripts."""

import json
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from eval_pipeline.model import Case, Check, Reply, Score, Simulation, ToolCall, Turn
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.model.events import AssistantMessage, SystemMessage, ToolCalls, UserMessage
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_report,
    make_case,
    make_contains_check,
    make_suite,
)

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
ARABIC_QUERY = "iPhone 15 هل يمكن إرجاع هذا الجهاز؟"
ARABIC_PHRASE = "خلال 30 يوما من Amazon"
SHARED_OPENING = "You are the assistant of a bookshop. Answer this customer briefly and politely: "


def build_refund_conversation():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    times = {"started_at": start, "finished_at": start + timedelta(milliseconds=120)}
    order = {"id": 7, "note": "Customer\u2019s \uff30\uff24\uff26 receipt", "total": 18.5}
    events = [
        SystemMessage("You handle refunds."),
        UserMessage("My book arrived torn."),
        AssistantMessage("Sorry about that. What is the order number?"),
        UserMessage("It is order 7."),
        ToolCalls(
            (
                ToolCall("get_order", {"id": 7}, json.dumps(order), id="a", **times),
                ToolCall("read_receipt", error="timeout", parent_id="a"),
            )
        ),
        ToolCalls((ToolCall("refund", {"id": 8}, "done"),)),
        AssistantMessage("Your refund is on its way."),
    ]
    return replace(
        build_conversation_reply(events),
        state={"status": "open"},
        trace_id=TRACE_ID,
        end_reason="user_ended",
    )


def build_conversation_report(store):
    calls = [{"name": name, "arguments": {"id": 7}} for name in ("get_order", "refund")]
    refund = make_case(
        "torn-book",
        Check("assert:tool_calls", options={"calls": calls, "ordered": True}),
        Check("assert:write_tools", options={"names": ["refund"], "calls": calls}),
        Check("assert:state", options={"state": {"status": "refunded"}}),
        make_contains_check("order number", "18.50"),
        query="",
    )
    turns = [
        Turn(f"t{n}", f"Question {n}", (Check(JUDGED) if n == 9 else make_contains_check("yes"),))
        for n in range(1, 17)
    ]
    questions = [f"{SHARED_OPENING}do you {verb} maps?" for verb in ("sell", "repair")]
    cases = [
        replace(
            make_case(ARABIC_QUERY, make_contains_check(ARABIC_PHRASE), query=ARABIC_QUERY),
            required=True,
        ),
        replace(refund, simulation=Simulation("Get order 7 refunded", "Impatient", 6)),
        Case("long", tuple(turns)),
        *(make_case(f"{q[:50]}... 00000{n}", query=q) for n, q in enumerate(questions)),
        make_case("vote", Check(JUDGED)),
        *(make_case(f"plain{n}", make_contains_check("absent")) for n in range(30)),
    ]
    suite = make_suite(cases, judges=("a", "b", "c"), name="support")
    suite = replace(suite, panel=replace(suite.panel, strategy="majority_vote"))

    def make_reply(trial, turn):
        if trial.case == "torn-book":
            return build_refund_conversation()
        if trial.case == ARABIC_QUERY:
            return "يمكن إرجاع iPhone 15 خلال 14 يوما.\nReturns take 14 days."
        return "no" if turn.id == "t14" else "yes"

    def grade(trial, turn, judge):
        scores = {"a": 1, "b": 0.49996, "c": 0.4 if trial.case == "vote" else 0.9}
        return Score(scores[judge], f"Reason of {judge}.")

    return build_report(suite, make_reply, grade, store)


def build_repeated_report(store):
    suite = make_suite(map(make_case, "abcd"), agents=("old", "new"), name="agents", repeats=3)

    def make_reply(trial, turn):
        is_failure = trial.agent == "old" and (trial.case == "c" or trial[1:] == (2, "b"))
        text = f"{'no' if is_failure else 'yes'} from {trial.agent} on try {trial.repeat}"
        return Reply(text, tool_calls=((ToolCall("search", {"q": trial.case}, "found"),),))

    return build_report(suite, make_reply, store=store)


def build_changed_report(store):
    """Return a report against a baseline. The store's previous evaluation is not that baseline."""
    names = ["words", "japanese", "long", "leak", "fixed", *(f"more{n}" for n in range(12))]
    lookup = ToolCall("get_order", {"id": 7}, "shipped")
    earlier_replies = {
        "words": Reply(
            "yes, returns take 30 days. Keys: old-secret new-secret",
            tool_calls=((lookup, ToolCall("refund", {"id": 7, "usd": 18}), ToolCall("notify")),),
        ),
        "japanese": "yes 返品は三十日以内です",
        "long": "yes " + " ".join(f"a{n}" for n in range(7000)),
        "fixed": "no idea",
        "leak": build_conversation_reply(
            [
                UserMessage("Is new-secret valid?"),
                *(AssistantMessage(f"yes, step {n}") for n in range(1, 30)),
                AssistantMessage("The code is private."),
                AssistantMessage("Goodbye."),
            ]
        ),
    }
    events = [
        UserMessage("Is new-secret valid?"),
        *(AssistantMessage(f"yes, step {n}") for n in range(30)),
        AssistantMessage("The code is staff-code."),
        AssistantMessage("Goodbye."),
    ]
    replies = {
        "words": Reply(
            "no, returns take 14 days.",
            tool_calls=((ToolCall("search"), lookup, ToolCall("refund", {"id": 8, "usd": 18})),),
        ),
        "japanese": "返品は十四日以内です",
        "long": " ".join(f"b{n}" for n in range(7000)),
        "leak": build_conversation_reply(events),
        "fixed": "yes",
    }

    def make_cases(secret):
        def make_forbidding_case(name, value):
            return make_case(name, Check("assert:not_contains", options={"values": [value]}))

        cases = [make_case(name) for name in names if name != "leak"]
        return [
            *cases,
            make_forbidding_case("leak", "staff-code"),
            make_forbidding_case("k", secret),
        ]

    earlier_suite = make_suite(make_cases("old-secret"), name="changed")
    baseline = build_report(
        earlier_suite, lambda trial, _: earlier_replies.get(trial.case, "yes"), store=store
    )
    build_report(earlier_suite, lambda *_: "no", store=store)
    suite = make_suite(
        make_cases("new-secret")[::-1], name="changed", baseline=baseline.evaluation.id
    )
    return build_report(suite, lambda trial, _: replies.get(trial.case, "no"), store=store)
