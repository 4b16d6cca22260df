"""The run launcher, with the permissions that the chart grants it."""

import dagster as dg
import pytest

from eval_pipeline.defs.cluster.launcher import OutageTolerantRunLauncher
from eval_pipeline.defs.executors import SHARD_STEP_TAG
from eval_pipeline.defs.factory import build_suite_definitions
from eval_pipeline.defs.files import FileSource
from eval_pipeline.defs.spec import SuiteSpec


def test_api_outage_reports_running_and_deleted_job_reports_unknown(
    kube, release, shared_instance, unreachable_kubeconfig
):
    def make_launcher(kubeconfig):
        launcher = OutageTolerantRunLauncher(
            "run",
            "config",
            dagster_home="/",
            job_namespace=release,
            load_incluster_config=False,
            kubeconfig_file=str(kubeconfig),
        )
        launcher.register_instance(shared_instance)
        return launcher

    run = shared_instance.add_run(dg.DagsterRun("any", status=dg.DagsterRunStatus.STARTED))
    daemon_kubeconfig = kube.create_kubeconfig(release, f"{release}-dagster")
    assert (
        make_launcher(unreachable_kubeconfig).check_run_worker_health(run).status.value == "RUNNING"
    )

    kube.run_kubectl("create", "job", f"dagster-run-{run.run_id}", "--image=any", "-n", release)
    assert make_launcher(daemon_kubeconfig).terminate(run.run_id)
    assert "deletionTimestamp" in kube.run_kubectl("get", "jobs", "-n", release, "-oyaml")
    run_without_job = dg.DagsterRun("any", status=dg.DagsterRunStatus.STARTED)
    assert (
        make_launcher(daemon_kubeconfig).check_run_worker_health(run_without_job).status.value
        == "UNKNOWN"
    )


@pytest.mark.parametrize(("is_sharded", "expected_account"), [(False, "run"), (True, "dagster")])
def test_only_a_sharded_run_gets_the_coordinator_account(
    kube, shared_instance, is_sharded, expected_account
):
    launcher = OutageTolerantRunLauncher(
        "run",
        "config",
        dagster_home="/",
        load_incluster_config=False,
        kubeconfig_file=str(kube.kubeconfig),
        coordinator_service_account_name="dagster",
    )
    launcher.register_instance(shared_instance)
    spec = SuiteSpec("smoke", (), is_sharded=is_sharded)
    job = build_suite_definitions([spec], FileSource(list, {})).resolve_job_def(spec.job_name)
    run = shared_instance.create_run_for_job(
        job, status=dg.DagsterRunStatus.SUCCESS, tags={SHARD_STEP_TAG: "true"}
    )
    pod_spec = launcher.get_container_context_for_run(run).run_k8s_config.pod_spec_config
    assert pod_spec["service_account_name"] == expected_account

    run_config = {"execution": {"config": {"service_account_name": "code"}}}
    with pytest.raises(dg.DagsterInvalidConfigError):
        dg.validate_run_config(job, run_config)
