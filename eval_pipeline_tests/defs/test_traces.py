"""The daily assets and schedule of a project entry with `traces:`."""

import shutil
from datetime import UTC, datetime, timedelta

import dagster as dg
import pytest

from eval_pipeline.definitions import defs, require_passed, when_passed
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.reports.store_summary import SummaryReader
from eval_pipeline.store import Store
from eval_pipeline_tests.defs.launching import (
    QUIET_RUN_CONFIG,
    get_metadata,
    launch_suite,
    list_records,
    make_request_counter,
    write_project,
)
from eval_pipeline_tests.formats.traces.spans import make_trace, write_spans

PRODUCTION = SuiteSpec("production", ())
ENTRY = {"name": "production", "traces": "traces", "start_date": "2026-03-01"}


def run_day(instance, day, *stages):
    selection = list(map(PRODUCTION.get_asset_key, stages)) or None
    result = launch_suite(instance, PRODUCTION, partition_key=day, asset_selection=selection)
    [check] = result.get_asset_check_evaluations()
    assert result.success == check.passed
    return check.passed, get_metadata(result, "score", day, PRODUCTION)


@pytest.fixture(autouse=True)
def project():
    write_project(ENTRY | {"forbidden_tools": "delete"})
    spans = make_trace("1", tool="search") + make_trace("2")
    write_spans(spans + make_trace("3", tool="delete", at="2026-03-11T08:00:00Z"), "traces/a.jsonl")


def test_each_day_has_its_own_verdict_and_an_empty_day_does_not_pass(instance):
    passed, metadata = run_day(instance, "2026-03-11")
    assert (passed, metadata["score"], metadata["conversations"]) == (False, 0.0, 1)
    passed, metadata = run_day(instance, "2026-03-12")
    assert (passed, metadata["verdict"], metadata["conversations"]) == (False, "inconclusive", 0)
    passed, metadata = run_day(instance, "2026-03-10")
    assert (passed, metadata["score"], metadata["conversations"]) == (True, 1.0, 2)
    assert [record.evaluation.labels["day"][-2:] for record in list_records()] in (
        ["11", "10"],
        ["10", "11"],
    )

    @dg.asset
    def release(context: dg.AssetExecutionContext) -> None:
        require_passed(context, PRODUCTION.get_asset_key("score"))

    with pytest.raises(dg.Failure, match="for 2026-03-12 is inconclusive"):
        dg.materialize([release], instance=instance, run_config=QUIET_RUN_CONFIG)


@pytest.mark.parametrize("stages", [("judge_aggregate", "score"), ("score",)])
def test_backfill_applies_new_checks_after_traces_expire(instance, stages):
    assert run_day(instance, "2026-03-10")[0]
    shutil.rmtree("traces")
    write_project(ENTRY | {"max_tool_calls": 0})
    passed, metadata = run_day(instance, "2026-03-10", *stages)
    assert (passed, metadata["score"], len(list_records())) == (False, 0.5, 2)


@pytest.mark.parametrize(("second_tool", "request_count"), [("search", 2), ("delete", 0)])
def test_when_passed_needs_the_latest_day_to_pass(instance, second_tool, request_count):
    days = [str(datetime.now(UTC).date() - timedelta(days=age)) for age in (2, 1)]
    write_project(ENTRY | {"forbidden_tools": "delete", "start_date": days[0]})
    for day, tool in zip(days, ["search", second_tool], strict=True):
        write_spans(make_trace(day, tool=tool, at=f"{day}T12:00:00Z"), f"traces/{day}.jsonl")
    options = {"deps": [PRODUCTION.get_asset_key("score")], "automation_condition": when_passed()}
    partitions = dg.DailyPartitionsDefinition(days[0])
    assets = [
        dg.asset(name="release", **options)(lambda: None),
        dg.asset(name="daily_release", partitions_def=partitions, **options)(lambda: None),
    ]
    definitions = dg.Definitions.merge(defs(), dg.Definitions(assets=assets))
    count_requests = make_request_counter(instance)
    count_requests(definitions)
    for day in reversed(days):
        run_day(instance, day)
    assert count_requests(definitions) == request_count


@pytest.mark.parametrize("has_traces", [False, True], ids=["missing traces", "empty day"])
def test_run_without_evaluation_replaces_earlier_pass_in_overview(instance, has_traces):
    assert run_day(instance, "2026-03-10")[0]
    if not has_traces:
        shutil.rmtree("traces")
    assert not launch_suite(instance, PRODUCTION, partition_key="2026-03-12").success
    [suite] = SummaryReader(Store()).read_suites()
    assert [summary.is_failed_start for summary in suite.recent] == [True, False]


def test_schedule_requests_last_complete_day(instance):
    definitions = defs()
    schedule = definitions.resolve_schedule_def("production_schedule")
    context = dg.build_schedule_context(
        instance,
        datetime(2026, 3, 11, 2, tzinfo=UTC),
        repository_def=definitions.get_repository_def(),
    )
    [request] = schedule.evaluate_tick(context).run_requests
    assert (schedule.cron_schedule, request.partition_key) == ("0 2 * * *", "2026-03-10")


def test_invalid_entry_is_listed_without_reading_traces():
    write_project(ENTRY | {"traces": "s3://bucket/prefix"})
    with pytest.raises(dg.DagsterInvalidDefinitionError, match="give a check"):
        defs()
