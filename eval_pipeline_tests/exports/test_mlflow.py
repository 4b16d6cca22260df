import uuid

import pytest

from eval_pipeline_tests.exports.helpers import (
    STORED_TEXTS,
    find_files_containing,
    handle_agent_request,
    make_conversations,
    make_hostile_data,
    make_live_config,
    run_lightspeed,
)
from eval_pipeline_tests.formats.lightspeed.support import KEYWORDS, make_conversation, make_turn
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.mlflow import Mlflow


class Experiment:
    def __init__(self, url):
        from mlflow import MlflowClient

        self.client = MlflowClient(url)
        self.entry = {"type": "mlflow", "tracking_uri": url, "experiment_name": uuid.uuid4().hex}

    @property
    def id(self):
        return self.client.get_experiment_by_name(self.entry["experiment_name"]).experiment_id

    def list_runs(self):
        return self.client.search_runs([self.id])

    def list_traces(self, **filters):
        return self.client.search_traces(locations=[self.id], **filters)

    def get_history(self, run, key):
        points = self.client.get_metric_history(run.info.run_id, key)
        return sorted((point.step, point.value) for point in points)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def experiment(mlflow):
    return Experiment(mlflow.url)


def test_run_has_params_metrics_table_and_traces(experiment, server):
    server.handler = make_judge_handler(0.8, fallback=handle_agent_request)
    model = {"provider": "openai", "model": "wise", "api_base": f"{server.url}/v1"}
    system = make_live_config(
        server,
        experiment.entry,
        llm_pool={"models": {"j(1)": model}},
        environment={"OPENAI_API_KEY": "key"},
    )
    two_metric_turn = make_turn(
        turn_metrics=[KEYWORDS, "custom:answer_correctness"], expected_response="hello"
    )
    cli_result = run_lightspeed(
        system, [make_conversation("twice", two_metric_turn), *make_hostile_data()], "--json"
    )
    assert (cli_result.code, cli_result.json["verdict"]) == (0, "passed")

    [logged] = experiment.list_runs()
    assert (logged.info.run_name, logged.info.status) == ("data.yaml", "FINISHED")
    assert logged.data.tags["eval_status"] == "complete"
    params = {"judge_model": "openai/wise", "judge_panel": "j(1)", "agents_enabled": "True"}
    assert logged.data.params.items() >= params.items()
    metrics = logged.data.metrics
    assert (metrics["aggregate/result_count"], metrics["aggregate/pass_rate"]) == (6, 1)
    assert metrics["aggregate/total_api_input_tokens"] == 500
    assert metrics["aggregate/mean_score/custom_answer_correctness"] == pytest.approx(0.8)
    assert experiment.get_history(logged, "judge/j_1_/custom_answer_correctness") == [(1, 0.8)]
    steps = [step for step, _ in experiment.get_history(logged, "pass/custom_keywords_eval")]
    assert steps == [0, 2, 3, 4, 5]

    table = experiment.client.load_table(experiment.id, "evaluation_results.json")
    assert list(table["response"])[2:] == STORED_TEXTS
    traces = experiment.list_traces(run_id=logged.info.run_id)
    spans = {span.name: span for trace in traces for span in trace.data.spans}
    assert [spans[f"{KEYWORDS} | c{n} | t"].inputs["response"] for n in range(4)] == STORED_TEXTS
    assert spans[f"{KEYWORDS} | twice | t"].outputs["threshold"] is None
    assert len(spans) == 6 and not experiment.client.search_registered_models()


def test_resume_replaces_run_and_repeated_export_changes_nothing(experiment, server):
    server.handler = lambda request: 401
    system, data = make_live_config(server, experiment.entry), make_conversations(*["hello"] * 12)
    run_lightspeed(system, data, "--concurrency", 1)
    [stopped] = experiment.list_runs()
    assert (stopped.info.status, stopped.data.tags["eval_status"]) == ("FAILED", "failed")

    server.handler = handle_agent_request
    assert run_lightspeed(system, data, "--resume").code == 0
    [resumed] = experiment.list_runs()
    assert cli("export", "last").code == 0
    assert [item.info.run_id for item in experiment.list_runs()] == [resumed.info.run_id]
    assert experiment.get_history(resumed, "pass/custom_keywords_eval") == [
        (n, 1) for n in range(12)
    ]
    assert len(experiment.list_traces(include_spans=False)) == 12


def test_password_in_tracking_uri_is_redacted(server, caplog):
    server.handler = lambda request: 403
    password = "passw0rd-of-mlflow"
    entry = {"type": "mlflow", "tracking_uri": server.url.replace("//", f"//me:{password}@")}
    cli_result = run_lightspeed({"storage": [entry]}, None)
    assert cli_result.code == 3 and "the export to mlflow failed" in caplog.text
    assert (
        password not in cli_result.out + cli_result.err + caplog.text
        and not find_files_containing(password)
    )


def test_sqlite_tracking_uri_needs_no_server(tmp_path):
    experiment = Experiment(f"sqlite:///{tmp_path}/mlflow.db")
    assert run_lightspeed({"storage": [experiment.entry]}, None).code == 0
    [logged] = experiment.list_runs()
    [trace] = experiment.list_traces(run_id=logged.info.run_id)
    assert trace.data.spans[0].outputs["result"] == "PASS"


@pytest.mark.parametrize("uri", ["mlruns", "./runs", "file:///runs", "file:runs"])
@pytest.mark.parametrize("in_environment", [False, True])
def test_file_store_is_rejected_before_any_call(server, monkeypatch, uri, in_environment):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri if in_environment else server.url)
    entry = {"type": "mlflow"} | ({} if in_environment else {"tracking_uri": uri})
    cli_result = run_lightspeed(make_live_config(server, entry), make_conversations("hello"))
    assert (cli_result.code, server.requests) == (
        2,
        [],
    ) and "file store cannot hold" in cli_result.err


@pytest.mark.parametrize(("failures", "code", "traces"), [(1, 0, 1), (3, 3, 0)])
def test_failed_version_request_does_not_drop_traces(
    experiment, monkeypatch, failures, code, traces
):
    from mlflow.store.tracking import rest_store

    send, faults = rest_store.http_request, [TimeoutError()] * failures

    def send_with_faults(**request):
        if request["endpoint"] == "/version" and faults:
            raise faults.pop()
        return send(**request)

    rest_store.RestStore._get_server_version.cache_clear()
    monkeypatch.setattr(rest_store, "http_request", send_with_faults)
    assert run_lightspeed({"storage": [experiment.entry]}, None).code == code
    assert len(experiment.list_traces(include_spans=False)) == traces
    assert cli("export", "last").code == 0
    assert len(experiment.list_runs()) == len(experiment.list_traces(include_spans=False)) == 1
