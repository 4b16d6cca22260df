"""report.html in a real browser."""

import functools
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from eval_pipeline.model import (
    Case,
    Check,
    Cost,
    Expected,
    Failure,
    Reply,
    Score,
    ToolCall,
    Turn,
    Usage,
)
from eval_pipeline.reports import html_cases
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_report,
    make_case,
    make_contains_check,
    make_suite,
)
from eval_pipeline_tests.reports.html_samples import (
    ARABIC_PHRASE,
    TRACE_ID,
    build_changed_report,
    build_conversation_report,
    build_repeated_report,
)
from eval_pipeline_tests.support.cli import cli

PHONE = {"viewport": {"width": 360, "height": 740}}
ALL_CASES = ["refund", "order", "essay", "outage", "greeting", "gift"]


def build_shop_report(store):
    lookup = ToolCall("get_order", {"id": 12345678901234567890})
    order = Case(
        "order",
        (
            Turn("hello", "Hi", (make_contains_check("yes"),)),
            Turn(
                "where",
                "Where is it?",
                (Check("custom:tool_eval"),),
                Expected(tool_calls=(((lookup,),),)),
            ),
        ),
        tags=("orders",),
    )
    reference = Expected(("Within 30 days.",), contexts=("Policy of 2026",))
    cases = [
        make_case(
            "refund",
            make_contains_check("yes", "30 days"),
            Check(JUDGED, 0.7),
            expected=reference,
            tags=("returns",),
        ),
        order,
        make_case("essay"),
        make_case("outage", tags=("orders",)),
        make_case("greeting"),
        make_case("gift", tags=("returns",)),
        Case("smalltalk", (Turn("1", "Nice day"),)),
    ]
    suite = make_suite(cases, judges=("strict", "lenient"))

    def make_earlier_reply(trial, turn):
        text = "no" if trial.case in ("greeting", "essay") else "yes 30 days"
        return Reply(text, tool_calls=((lookup,),))

    usage_and_cost = {"usage": Usage(90, 10), "cost": Cost(Decimal("0.25"), "m")}
    replies = {
        "refund": Reply(
            "yes, in 14 days", ("Policy of 2021, aardvark",), latency=0.3, **usage_and_cost
        ),
        "order": Reply("yes", tool_calls=((ToolCall("search", {"q": "it"}, "nothing"),),)),
        "essay": Reply("Once upon a", stop_reason="max_tokens", latency=0.1),
        "outage": Failure("Network", "connection refused"),
        "greeting": "yes",
        "gift": Reply("yes", latency=4.0),
    }
    scores = {"strict": Score(0.2, "Wrong period."), "lenient": Score(0.9, "Close enough.")}
    build_report(suite, make_earlier_reply, lambda *_: Score(1), store)
    return build_report(
        suite, lambda t, _: replies[t.case], lambda t, _, judge: scores[judge], store
    )


def build_large_report(store):
    suite = make_suite(
        [make_case(f"c{n}") for n in range(225)], agents=("old", "new"), name="crowd"
    )
    return build_report(
        suite,
        lambda t, _: "no" if t[::2] == ("new", "c224") else f"yes token-{t.agent}-{t.case}.",
        store=store,
    )


def build_review_report(store):
    """Return a report whose judge fails 12 of 36 cases. The ids need escaping in a CSV file."""
    check, expected = Check(JUDGED), Expected(("yes",))
    cases = [make_case(f'={n},"é"', check, expected=expected) for n in range(36)]
    failed_ids = {case.id for case in cases[::3]}
    return build_report(
        make_suite(cases, judges=("strict",), name="review"),
        lambda *_: "yes",
        lambda trial, *_: Score(
            float(trial.case not in failed_ids), "Compared with the reference."
        ),
        store,
    )


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    reports = {
        "shop": build_shop_report(store),
        "review": build_review_report(store),
        "crowd": build_large_report(store),
        "support": build_conversation_report(store),
        "agents": build_repeated_report(store),
        "changed": build_changed_report(store),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(html_cases, "MAX_DETAIL_BYTES", 1)
        reports["overflowing"] = build_large_report(store)
    return {name: Path(r.record.reports.locate_file("report.html")) for name, r in reports.items()}


def expect_list(page):
    return expect(page.locator("#list b"))


def expect_open_case(page):
    return expect(page.locator("#detail h3"))


def expect_box(page, label):
    return expect(page.locator(f"#detail p.label:has-text('{label}') + .box").last)


def test_overview_renders_without_javascript(open_report):
    with open_report("shop", java_script_enabled=False) as page:
        expect(page.locator("h1")).to_have_text("Failed smoke")
        for part, texts in {
            "#verdict": [
                "passed 2 of 6 cases, short of the threshold 0.85",
                "1 reply was cut off",
                "did not count: smalltalk",
                "the prompt and model were tested, not the agent's tools",
            ],
            "#causes": [
                'lacks "30 days"',
                "Wrong period.",
                "It replied yes, in 14 days",
                "connection refused",
                "--only-failed",
                "--resume",
            ],
            "#changes": ["2 newly failing", "1 newly unknown", "1 newly passing"],
            "#usage": ["4.0 s", "$0.2500 and 5 unpriced"],
        }.items():
            for text in texts:
                expect(page.locator(part)).to_contain_text(text)
        expect(page.locator("#history circle")).to_have_count(2)
        expect(page.locator("#by-tag tbody tr")).to_have_text(
            [re.compile(r"orders.*0/2", re.S), re.compile(r"returns.*1/2", re.S)]
        )
        expect(page.locator("#cases")).to_be_hidden()


def test_filters_combine_and_persist_after_reload(open_report):
    with open_report("shop") as page:
        expect_list(page).to_have_text(ALL_CASES)
        page.select_option("[name=outcome]", "failed")
        expect_list(page).to_have_text(["refund", "order", "essay"])
        page.select_option("[name=metric]", "assert:contains")  # which `order` passed
        expect_list(page).to_have_text(["refund", "essay"])
        page.select_option("[name=tag]", "returns")
        expect_list(page).to_have_text(["refund"])
        page.reload()
        expect(page.locator("#count")).to_have_text("1 of 6 cases")
        expect(page.locator("[name=tag]")).to_have_value("returns")
        page.click("#clear")
        page.select_option("[name=sort]", "slowest")
        expect_open_case(page).to_have_text("gift")
        for flag, names in {"truncated": ["essay"], "disputed": ["refund"]}.items():
            page.select_option("[name=flag]", flag)
            expect_list(page).to_have_text(names)


def test_search_covers_contexts_tool_calls_and_judge_reasons(open_report):
    with open_report("shop") as page:
        for query, names in {
            "AARDVARK": ["refund"],
            "search nothing": ["order"],
            "enough period": ["refund"],
            "(.*": [],
        }.items():
            page.fill("[name=q]", query)
            expect_list(page).to_have_text(names)
        expect(page.locator("#detail")).to_have_text("No case matches.")


def test_overview_links_filter_cases_and_support_back_button(open_report):
    with open_report("shop") as page:
        page.click("#changes >> text=2 newly failing")
        expect_list(page).to_have_text(["refund", "order"])
        expect(page.locator("#list")).to_be_in_viewport()
        page.click("#causes h3 >> text=No reply")
        expect_list(page).to_have_text(["outage"])
        page.go_back()
        expect_list(page).to_have_text(["refund", "order"])
        page.click("#causes bdi:text-is('essay')")
        expect_box(page, "Actual reply").to_contain_text("Cut off at the token limit")


def test_detail_shows_expected_actual_and_all_votes(open_report):
    with open_report("shop", "#case=refund") as page:
        expect_box(page, "Expected reply").to_contain_text("Within 30 days.")
        expect(page.locator("#detail .missing")).to_have_text("missing: 30 days")
        expect_box(page, "Actual reply").to_contain_text("yes, in 14 days")
        expect_box(page, "Expected contexts").to_have_text("Policy of 2026")
        expect_box(page, "Actual contexts").to_contain_text("Policy of 2021")
        votes = ["0.9 lenientClose enough.", "0.2 strictWrong period."]
        expect(page.locator(".votes li")).to_have_text(votes)
        page.click("#list >> text=order >> nth=0")
        expect(page.locator("#detail h4")).to_have_text(
            ["Turn 1 of 2: hello", "Turn 2 of 2: where"]
        )
        expect_box(page, "Expected tool calls").to_contain_text("12345678901234567890")
        expect_box(page, "Actual tool calls").to_contain_text('1searchnew call{"q": "it"}')
        assert page.url.endswith("#case=order")


def test_keyboard_navigation(open_report):
    with open_report("shop") as page:
        press, current = page.keyboard.press, page.locator("#list [aria-current]")
        expect_list(page).to_have_text(ALL_CASES)
        for key, name in [
            ("j", "refund"),
            ("j", "order"),
            ("ArrowDown", "essay"),
            ("k", "order"),
            ("End", "gift"),
            ("j", "gift"),
        ]:
            press(key)
            expect_open_case(page).to_have_text(name)
            expect(current).to_be_focused()
        press("Enter")
        expect(page.locator("#detail")).to_be_focused()
        press("Escape")
        expect(current).to_be_focused()
        press("Tab")  # the list is a single tab stop
        expect(page.locator("#detail")).to_be_focused()
        press("/")
        page.keyboard.type("ask essay")
        expect_list(page).to_have_text(["essay"])
        press("Enter")
        expect(current).to_be_focused()


def test_narrow_viewport_has_no_overflow_and_detail_replaces_list(open_report):
    with open_report("shop", **PHONE) as page:
        fits = "document.documentElement.scrollWidth <= 360"
        assert page.evaluate(fits)
        for close_detail in (lambda: page.click("text=All cases"), page.go_back):
            expect(page.locator("#detail")).to_be_hidden()
            page.click("#list b:text-is('refund')")
            expect(page.locator("#list")).to_be_hidden()
            expect_open_case(page).to_be_in_viewport()
            assert page.evaluate(fits)
            close_detail()
            expect(page.locator("#list")).to_be_visible()


def test_theme_follows_system_and_can_be_switched(open_report):
    with open_report("shop", color_scheme="dark") as page:
        expect(page.locator("#verdict")).to_have_css("background-color", "rgb(23, 27, 34)")
        page.click("button:text-is('Light')")
        expect(page.locator("#verdict")).to_have_css("background-color", "rgb(255, 255, 255)")
        page.reload()
        expect(page.locator("button:text-is('Dark')")).to_be_visible()
        expect(page.locator("#verdict")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_cases_are_paginated_and_search_covers_all_pages(open_report):
    with open_report("crowd", "#case=new/c200") as page:
        expect_box(page, "new reply").to_contain_text("token-new-c200.")
        expect(page.locator("#page")).to_have_text("201 to 225")
        page.click("#back")
        expect_list(page).to_have_count(100)
        page.fill("[name=q]", "token-new-c223")
        expect_list(page).to_have_text(["c223"])
        page.click("#by-agent bdi:text-is('old')")
        expect(page.locator("#count")).to_have_text("225 of 225 cases, 225 of 450 tries")


def test_size_limit_keeps_failures_and_reports_omitted_details(open_report):
    with open_report("overflowing") as page:
        expect_open_case(page).to_have_text("c224")
        expect_box(page, "Actual reply").to_contain_text("no")
        page.fill("[name=q]", "new/c223")
        expect(page.locator("#detail")).to_contain_text("no room for the transcript")
        expect(page.locator("#count")).to_contain_text("449 transcripts not searched")


def test_unknown_hash_values_match_no_case(open_report):
    with open_report("shop", "#metric=nope&sort=constructor&case=%E0%A4%A&__proto__=1") as page:
        expect(page.locator("#count")).to_have_text("0 of 6 cases")
        page.click("#clear")
        expect_list(page).to_have_text(ALL_CASES)


def test_conversation_shows_messages_calls_state_and_trace_id(open_report):
    with open_report("support", "#case=torn-book") as page:
        expect(page.locator(".event:is(.user, .assistant) .text, .event code")).to_have_text(
            [
                "My book arrived torn.",
                "Sorry about that. What is the order number?",
                "It is order 7.",
                "get_order",
                "read_receipt",
                "refund",
                "Your refund is on its way.",
            ]
        )
        expect(page.locator(".end-reason")).to_contain_text("The simulated user ended")
        expect_box(page, "Simulated user, at most 6 turns").to_contain_text("Get order 7 refunded")
        expect_box(page, "Expected tool calls").to_contain_text(
            '1get_order{"id": 7}2refundmissing{"id": 7}'
        )
        expect(page.locator(".pair .signature:has(.locate) > :not(button)")).to_have_text(
            ["1", "get_order", "120 ms", "2", "read_receipt", "error", "3", "refund", "unexpected"]
        )
        page.click(".flagged .locate")
        expect(page.locator(".event .flagged")).to_be_in_viewport()
        expect_box(page, "Expected final state").to_have_text('{"status": "refunded"}')
        expect_box(page, "Actual final state").to_have_text('{"status": "open"}')
        expect(page.locator("#detail .missing")).to_have_text("missing: 18.50")
        expect(page.locator(".trace code")).to_have_text(TRACE_ID)


def test_links_open_their_reason_turn_or_vote(open_report):
    with open_report("support") as page:
        page.click("#causes >> text=and 27 more")
        expect(page.locator("#count")).to_contain_text("30 of 36 cases")
        page.click("#causes a:has-text('vote')")
        expect(page.locator(".summary")).to_have_text(
            "only 1 of 3 judges gave 0.5 or more, needs 2"
        )
        expect(page.locator(".judge.FAIL b")).to_have_text(["0.49996", "0.4"])
        page.click("#agreement a:has-text('turn t9')")
        expect(page.locator("h4:text-is('Turn 9 of 16: t9')")).to_be_in_viewport()
        expect(page.locator(".turn-links button")).to_have_text(
            ["Turn 9 disputed", "Turn 14 failed"]
        )
        expect(page.locator("#list [aria-current] small")).to_contain_text("Turn 14: the reply")
        page.click("text=Turn 14 failed")
        expect(page.locator("#detail .result.FAIL")).to_be_in_viewport()
        page.evaluate("location.hash = '#case=nope'")
        expect(page.locator("#detail .notice")).to_have_text("This report has no case named nope.")
        expect(page.locator("#list [aria-current]")).to_have_count(0)


def test_search_folds_text_ignores_labels_and_reveals_match(open_report):
    with open_report("support") as page:
        for query, names in {
            '"must contain"': [],
            "\uff2c\uff2f\uff2e\uff27": ["long"],
            "PASS": [],
            '"torn arrived"': [],
            TRACE_ID: ["torn-book"],
            "user_ended": [],
            "\u201ccustomer's pdf\u201d": ["torn-book"],
        }.items():
            page.fill("[name=q]", query)
            expect_list(page).to_have_text(names)
        expect(page.locator(".hit")).to_have_text("Customer\u2019s \uff30\uff24\uff26")
        page.keyboard.press("Enter")
        expect(page.locator(".hit")).to_be_in_viewport()


def test_names_are_distinct_and_ordered_by_their_direction(open_report):
    get_left = """(element, word) => {
        const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
        const range = new Range();
        while (!walker.nextNode().data.includes(word));
        const start = walker.currentNode.data.indexOf(word);
        range.setStart(walker.currentNode, start);
        range.setEnd(walker.currentNode, start + word.length);
        return range.getBoundingClientRect().left;
    }"""
    first_word = ARABIC_PHRASE.split()[0]
    with open_report("support") as page:
        for parent, name, reason in (("#causes", ".case", ".why"), ("#list", "b", "small")):
            for selector, words_from_left in (
                (name, ["هل", "iPhone"]),
                (reason, ["lacks", "Amazon", "30", first_word]),
            ):
                element = page.locator(f"{parent} {selector}", has_text=words_from_left[1])
                positions = [element.evaluate(get_left, word) for word in words_from_left]
                assert positions == sorted(positions)
        expect(page.locator("#verdict .reason bdi[dir=rtl]")).to_contain_text("iPhone")
        expect(page.locator("#list b", has_text="You are")).to_have_text(
            ["You are the … do you sell maps?", "You are the … do you repair maps?"]
        )


def test_back_on_phone_restores_list_position(open_report):
    get_positions = "[scrollY, document.getElementById('list').scrollTop]"
    with open_report("crowd", **PHONE) as page:
        page.click("#on")
        link = page.locator("#list a", has_text="c150")
        link.scroll_into_view_if_needed()
        positions = page.evaluate(get_positions)
        assert min(positions) > 0
        for close_detail in (page.go_back, lambda: page.click("text=All cases")):
            link.click()
            expect_open_case(page).to_have_text("c150")
            close_detail()
            expect(link).to_be_in_viewport()
            expect(page.locator("#detail")).to_be_hidden()
            assert page.evaluate(get_positions) == positions


def test_tries_are_grouped_and_agents_are_side_by_side(open_report):
    with open_report("agents") as page:
        expect(page.locator("#ranking")).to_be_in_viewport(ratio=1)
        expect(page.locator("#ranking tbody tr").last).to_contain_text("-0.33")
        expect(page.locator("#count")).to_have_text("4 cases, 24 tries")
        expect_list(page).to_have_text(["b", "c", "a", "d"])
        replies = page.locator(".columns .box > .text")
        expect(replies).to_have_text(["no from old on try 2", "yes from new on try 2"])
        assert replies.first.bounding_box()["y"] == replies.last.bounding_box()["y"]
        page.click(".try >> nth=2")
        page.reload()
        expect(replies).to_have_text(["yes from old on try 3", "yes from new on try 3"])


def test_changed_case_shows_differences_from_baseline(open_report, pages):
    assert not re.search("old-secret|new-secret|staff-code", pages["changed"].read_text())
    with open_report("changed") as page:
        expect(page.locator("#changes h2")).to_have_text("Since the baseline")
        expect(page.locator("#causes")).to_contain_text("It replied The code is [masked].")
        page.click("#baseline a.more")
        expect(page.locator("#count")).to_have_text("16 of 18 cases")
        page.click("#list a:has-text('words')")
        expect(page.locator(".earlier-outcome")).to_contain_text("Earlier result: passed in")
        expect(page.locator("#detail del")).to_have_text(
            ["yes", "30", "Keys:", "[masked]", "", "[masked]", "7", "notify"]
        )
        expect(page.locator("#detail ins")).to_have_text(["no", "14", "search", "8"])
        page.click("#list a:has-text('japanese')")
        expect(page.locator("#detail del")).to_have_text(["yes", "三"])
        expect(page.locator("#detail ins")).to_have_text(["四"])
        page.click("#list a:has-text('long')")  # over the limit of steps, so compared by sentence
        expect(page.locator("#detail ins")).to_have_text([re.compile("^b0 .* b6999$")])

        page.click("#list a:has-text('leak')")
        expect(page.locator("#detail del")).to_have_text(["private"])
        expect(page.locator("#detail ins")).to_have_text(["yes, step 0", "[masked]"])
        expect(page.locator(".leak")).not_to_be_in_viewport()
        page.click("text=Show the message with the forbidden string")
        expect(page.locator(".leak")).to_be_in_viewport()
        expect(page.locator(".leak .text")).to_have_text("The code is [masked].")

        page.click("#clear")
        page.fill("[name=q]", '"no idea"')
        expect_list(page).to_have_text(["fixed"])
        expect(page.locator(".earlier-outcome")).to_contain_text('the reply lacks "yes"')


def test_diff_finds_a_longest_common_subsequence(open_report):
    source = (Path(html_cases.__file__).with_name("templates") / "diff.js").read_text()
    generator = random.Random(1)
    inputs = [
        ["".join(generator.choices("abc", k=generator.randrange(9))) for _ in range(2)]
        for _ in range(300)
    ]

    @functools.cache
    def compute_lcs_length(a, b):
        if not (a and b):
            return 0
        if a[0] == b[0]:
            return 1 + compute_lcs_length(a[1:], b[1:])
        return max(compute_lcs_length(a[1:], b), compute_lcs_length(a, b[1:]))

    with open_report("shop") as page:
        script = f"(inputs) => {{ {source}; return inputs.map((p) => findCommonIndexes(...p)); }}"
        outputs = page.evaluate(script, inputs)
    for (a, b), pairs in zip(inputs, outputs, strict=True):
        assert len(pairs) == compute_lcs_length(a, b)
        assert all(a[i] == b[j] for i, j in pairs)
        assert all(p[0] < q[0] and p[1] < q[1] for p, q in itertools.pairwise(pairs))


def test_keyboard_labels_survive_a_reload_and_override_the_judge(open_report, pages, tmp_path):
    store = pages["review"].parents[5]
    with open_report("review") as page:
        status = page.locator("#review-status")
        page.select_option("#review select", "30")
        expect(page.locator("#count")).to_contain_text("30 of 36 cases")
        page.locator("#list a").first.click()
        first_name = page.locator("#detail h3").inner_text()
        page.keyboard.press("w")  # failures come first, so this labels it pass
        expect(status).to_have_text("1 label; 1 of 30 sampled cases done")
        page.reload()
        expect(status).to_have_text("1 label; 1 of 30 sampled cases done")
        for _ in range(29):
            page.keyboard.press("r")
        expect(status).to_have_text("30 labels; 30 of 30 sampled cases done")
        page.keyboard.press("u")
        expect(status).to_have_text("29 labels; 29 of 30 sampled cases done")
        page.get_by_role("button", name="Right").click()
        page.locator("[name=q]").press_sequentially("wu")  # typing labels nothing
        page.locator("#list").click()
        page.locator("#clear").click()
        with page.expect_download() as download:
            page.keyboard.press("s")
        download.value.save_as(labels_path := tmp_path / download.value.suggested_filename)
        *_, evaluation_id, _, _ = page.locator("#review-command code").inner_text().split()

    with ThreadPoolExecutor() as executor:  # Playwright's event loop occupies this thread
        arguments = evaluation_id, "--labels", labels_path, "--store", store, "--json"
        summary = executor.submit(cli, "rescore", *arguments).result().json
    labels = summary["labels"]
    assert (labels["results"], labels["changed_to_pass"], labels["changed_to_fail"]) == (30, 1, 0)
    assert (summary["cases"]["passed"], labels["corrected"][0]["sample_size"]) == (25, 30)

    pages["labelled"] = Path(summary["report"])
    with open_report("labelled", "#" + urlencode({"case": first_name})) as page:
        expect(page.locator("#verdict")).to_contain_text("score with human labels")
        expect(page.locator("#verdict")).to_contain_text("corrected for the judges' errors")
        expect(page.locator(".result.PASS")).to_contain_text("overrides the judge's FAIL")
