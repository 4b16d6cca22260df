"""Installs the Helm chart and runs its pods' commands as local processes, without a kubelet."""

import base64
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import boto3
import dagster as dg
import yaml

# Private: Dagster has no public client for a code server.
from dagster._core.remote_origin import GrpcServerCodeLocationOrigin

from eval_pipeline_tests.support.kubernetes import DEPLOY
from eval_pipeline_tests.support.programs import ServerProcess, install_environment, is_listening

REQUIRED = {"image": {"repository": "example/eval-pipeline"}, "region": "us-east-1"}
LOOPBACK = "http://127.0.0.1:*"
SHARD = "east"  # not the default, so a Job finds its suite only if it receives the shard name


def run_helm(kube, *arguments, **values):
    command = [
        install_environment("helm", "kubernetes-helm") / "helm",
        *arguments,
        DEPLOY / "chart",
    ]
    return subprocess.run(
        [*command, "--kubeconfig", kube.kubeconfig, "--values", "-"],
        input=json.dumps(REQUIRED | {"storeBucket": "store"} | values),
        capture_output=True,
        text=True,
        env={"HOME": str(kube.directory)},
    )


def install_chart(kube, **values):
    """Install a release into a new `restricted` namespace of the same name, and return the name."""
    name = kube.create_namespace()
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    kube.request("PATCH", f"/api/v1/namespaces/{name}", {"metadata": {"labels": labels}})
    process = run_helm(kube, "install", name, "--namespace", name, **values)
    assert process.returncode == 0 and "PodSecurity" not in process.stderr, process.stderr
    return name


def validate_pod(kube, namespace, template):
    """Raise unless the API server admits the pod under strict field validation."""
    path = f"/api/v1/namespaces/{namespace}/pods?dryRun=All&fieldValidation=Strict"
    metadata = {"name": "pod", "labels": template["metadata"]["labels"]}
    kube.request("POST", path, {"metadata": metadata, "spec": template["spec"]})


def assume_role(minio, role, reports, store):
    """Return environment variables that limit boto3 to the policy in deploy/iam/ROLE.json."""
    text = (DEPLOY / "iam" / f"{role}.json").read_text()
    policy = json.loads(text.replace("REPORTS_BUCKET", reports).replace("STORE_BUCKET", store))
    policy["Statement"] = [s for s in policy["Statement"] if s["Resource"] != "KMS_KEY_ARN"]
    keys = (
        boto3.Session()
        .client("sts", endpoint_url=minio.url)
        .assume_role(
            RoleArn=f"arn:aws:iam::000000000000:role/{role}",
            RoleSessionName=role,
            Policy=json.dumps(policy),
        )["Credentials"]
    )
    return {
        "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
        "AWS_SESSION_TOKEN": keys["SessionToken"],
    }


class LocalDeployment:
    """The chart's code server, daemon and Jobs as processes, each with its pod's permissions."""

    def __init__(self, kube, minio, postgres, directory, port, namespaces=(), **values):
        self.kube, self._directory, self._port = kube, Path(directory), port
        secret = {"postgresql-password": "test-password"}
        database = {"host": "127.0.0.1", "port": postgres.port, "existingSecret": "database"}
        self.name = install_chart(
            kube,
            postgresql=database | {"user": "postgres", "database": "postgres"},
            code={"port": port},
            gateways=[LOOPBACK],
            shards=[{"name": SHARD, "namespaces": namespaces}],
            env={"AWS_ENDPOINT_URL": minio.url},
            dagster={
                "run_launcher": {"config": {"load_incluster_config": False}},
                "local_artifact_storage": {"config": {"base_dir": str(self._directory / "local")}},
                "run_monitoring": {"poll_interval_seconds": 2},
            },
            **values,
        )
        self._core_path = f"/api/v1/namespaces/{self.name}"
        self._jobs_path = f"/apis/batch/v1/namespaces/{self.name}/jobs"
        kube.request(
            "POST",
            f"{self._core_path}/secrets",
            {"metadata": {"name": "database"}, "stringData": secret},
        )
        self._credentials = {
            f"{self.name}-{role}": {
                "KUBECONFIG": str(kube.create_kubeconfig(self.name, f"{self.name}-{role}")),
                **assume_role(minio, role, values["reportsBucket"], values["storeBucket"]),
            }
            for role in ("run", "code", "dagster")
        }
        self.home = self._directory / "config"
        self.home.mkdir()
        for name, text in self._read_data("configmaps", f"{self.name}-config").items():
            (self.home / name).write_text(self._to_local(text))
        self.code = self._build_program(f"code-{SHARD}", lambda: is_listening(port))
        self.daemon = self._build_program("daemon", lambda: True)
        self.pods, self._finished_jobs = {}, set()
        self._stopping = threading.Event()
        self._kubelet = threading.Thread(target=self._run_jobs)

    def __enter__(self):
        os.environ["DAGSTER_PG_PASSWORD"] = "test-password"
        self.instance = dg.DagsterInstance.from_config(str(self.home))  # also creates the tables
        self.code.start()
        self.daemon.start()
        self._kubelet.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._kubelet.join()
        for name, pod in self.pods.items():
            if pod.poll() is None:
                self.kill_job(name)
        self.daemon.stop()
        self.code.stop()
        self.instance.dispose()

    def kill_job(self, job):
        os.killpg(self.pods[job].pid, signal.SIGKILL)
        self.pods[job].wait()

    def list_loaded_jobs(self):
        origin = GrpcServerCodeLocationOrigin("127.0.0.1", self._port)
        with origin.create_location(self.instance) as location:
            [repository] = location.get_repositories().values()
            return [job.name for job in repository.get_all_jobs() if job.name.endswith("_job")]

    def run_liveness_probe(self):
        spec = self._get_pod_spec(f"code-{SHARD}")
        command = spec["containers"][0]["livenessProbe"]["exec"]["command"]
        return subprocess.run(
            self._build_command(command), **self._build_process_options(spec)
        ).returncode

    def _run_jobs(self):
        while not self._stopping.wait(0.5):
            try:
                for job in self.kube.request("GET", self._jobs_path)["items"]:
                    self._reconcile_job(job["metadata"]["name"], job["spec"]["template"])
            except OSError as error:  # a test may have stopped the API server
                print(f"cannot reconcile Jobs: {error}", file=sys.stderr)

    def _reconcile_job(self, name, template):
        if name not in self.pods:
            validate_pod(self.kube, self.name, template)
            command = self._build_command(template["spec"]["containers"][0]["args"])
            process_options = self._build_process_options(template["spec"])
            with (self._directory / f"{name}.log").open("wb") as log:
                self.pods[name] = subprocess.Popen(
                    command, stdout=log, stderr=log, start_new_session=True, **process_options
                )
        elif (exit_code := self.pods[name].poll()) is not None and name not in self._finished_jobs:
            status = {"failed" if exit_code else "succeeded": 1}
            self.kube.request("PATCH", f"{self._jobs_path}/{name}/status", {"status": status})
            self._finished_jobs.add(name)

    def _get_pod_spec(self, name):
        path = f"/apis/apps/v1/namespaces/{self.name}/deployments/{self.name}-{name}"
        return self.kube.request("GET", path)["spec"]["template"]["spec"]

    def _build_program(self, name, ready):
        spec = self._get_pod_spec(name)
        command = self._build_command(spec["containers"][0]["command"])
        log = self._directory / f"{name}.log"
        return ServerProcess(
            command, log, ready, stop_signal=signal.SIGKILL, **self._build_process_options(spec)
        )

    def _build_command(self, arguments):
        return [Path(sys.executable).with_name(arguments[0]), *map(self._to_local, arguments[1:])]

    def _build_process_options(self, spec):
        [container] = spec["containers"]
        mounts = {m["name"]: self._to_local(m["mountPath"]) for m in container["volumeMounts"]}
        assert mounts["config"] == str(self.home)
        env = {}
        for source in container["envFrom"]:
            env |= self._read_data("configmaps", source["configMapRef"]["name"])
        for variable in container["env"]:
            env[variable["name"]] = variable.get("value", "")
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                encoded = self._read_data("secrets", secret["name"])[secret["key"]]
                env[variable["name"]] = base64.b64decode(encoded).decode()
        env = {name: self._to_local(value) for name, value in env.items()}
        host_environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._directory),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        return {
            "env": env | host_environment | self._credentials[spec["serviceAccountName"]],
            "cwd": self._directory,
        }

    def _read_data(self, kind, name):
        return self.kube.request("GET", f"{self._core_path}/{kind}/{name}")["data"]

    def _to_local(self, text):
        """Replace the cluster's host names and mount path with local ones."""
        text = text.replace("/etc/eval-pipeline", str(self.home))
        text = text.replace(f"{self.name}-code-{SHARD}", "127.0.0.1")
        return text.replace("0.0.0.0", "127.0.0.1")


def render_chart(kube, **values):
    process = run_helm(kube, "template", "ep", "--kube-version", "1.34.0", **values)
    assert process.returncode == 0, process.stderr
    documents = filter(None, yaml.safe_load_all(process.stdout))
    return {(d["kind"], d["metadata"]["name"]): d for d in documents}
