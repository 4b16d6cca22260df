import os
import socket
import uuid

import dagster as dg
import pytest

from eval_pipeline_tests.cluster.chart import LOOPBACK, assume_role, install_chart
from eval_pipeline_tests.cluster.location import Location
from eval_pipeline_tests.cluster.tenants import Tenant
from eval_pipeline_tests.support.kubernetes import Kubernetes


@pytest.fixture(scope="package")
def kube(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.install_crds()
        yield cluster


@pytest.fixture(scope="package")
def release(kube):
    """The name, and namespace, of a release with the chart's default values."""
    return install_chart(kube)


@pytest.fixture
def unreachable_kubeconfig(kube, tmp_path):
    """A kubeconfig for a port that is bound but does not accept connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url, path = f"https://127.0.0.1:{bound_socket.getsockname()[1]}", tmp_path / "unanswered"
        path.write_text(kube.kubeconfig.read_text().replace(kube.url, url))
        yield str(path)


@pytest.fixture(scope="package")
def s3(minio):
    return minio.create_client()


@pytest.fixture
def reports(s3):
    name = f"reports-{uuid.uuid4()}"
    s3.create_bucket(Bucket=name)
    return name


@pytest.fixture
def tenant(kube, server, s3, reports):
    return Tenant(kube, server.url, s3, reports)


@pytest.fixture
def code_server_environment(kube, release, minio, tenant, tmp_path):
    """Configure this process as a code server, with the chart's RBAC and IAM policy."""
    os.environ.update(
        assume_role(minio, "code", tenant.reports, "store"),
        KUBECONFIG=str(kube.create_kubeconfig(release, f"{release}-code")),
        AWS_ENDPOINT_URL=minio.url,
        EVAL_PIPELINE_STORE=str(tmp_path / "store"),
        EVAL_PIPELINE_REPORTS_BUCKET=tenant.reports,
        EVAL_PIPELINE_NAMESPACES=tenant.namespace,
        EVAL_PIPELINE_GATEWAYS=LOOPBACK,
    )


@pytest.fixture(scope="package")
def shared_instance(tmp_path_factory):
    home = tmp_path_factory.mktemp("dagster")
    (home / "dagster.yaml").write_text(
        "{telemetry: {enabled: false}, run_retries: {enabled: true}}"
    )
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield instance


@pytest.fixture
def location(code_server_environment, shared_instance, tenant, monkeypatch):
    """The cluster's definitions. The test triggers each sensor tick and run."""
    os.environ.update(
        DAGSTER_HOME=shared_instance.root_directory, EVAL_PIPELINE_SHARD=tenant.namespace
    )
    return Location(shared_instance, tenant, monkeypatch)
