"""A real Kubernetes API server on etcd. No controller or kubelet runs."""

import json
import secrets
import ssl
import subprocess
import urllib.request
from pathlib import Path

import yaml

from eval_pipeline_tests.support.programs import ServerProcess, find_free_port, install_environment

DEPLOY = Path(__file__).parents[2] / "deploy"


class Kubernetes:
    """`kubeconfig` has administrator rights. `api` is the restartable API server process."""

    def __init__(self, directory):
        self.directory = directory = Path(directory)
        self._bin_directory = install_environment(
            "kubernetes", "kubernetes-server", "kubernetes-client", "etcd", "openssl"
        )
        self._token = secrets.token_hex(16)
        self._ca = directory / "certs" / "apiserver.crt"
        port, key = find_free_port(), directory / "accounts.key"
        self.url = f"https://127.0.0.1:{port}"
        self.kubeconfig = self._write_kubeconfig("admin", self._token)
        (directory / "tokens.csv").write_text(f'{self._token},admin,1,"system:masters"\n')
        subprocess.run(
            [self._bin_directory / "openssl", "genrsa", "-out", key, "2048"],
            check=True,
            capture_output=True,
        )
        client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
        self._etcd = ServerProcess(
            [
                self._bin_directory / "etcd",
                f"--data-dir={directory / 'etcd'}",
                f"--listen-client-urls={client_url}",
                f"--advertise-client-urls={client_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster=default={peer_url}",
            ],
            directory / "etcd.log",
            lambda: urllib.request.urlopen(f"{client_url}/health").status == 200,
            env={},
        )
        self.api = ServerProcess(
            [
                self._bin_directory / "kube-apiserver",
                f"--etcd-servers={client_url}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",  # loopback cannot be a Service's endpoint
                f"--secure-port={port}",
                f"--cert-dir={self._ca.parent}",
                f"--token-auth-file={directory / 'tokens.csv'}",
                "--authorization-mode=RBAC",
                "--anonymous-auth=false",
                "--profiling=false",
                "--service-account-issuer=https://127.0.0.1",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
                "--service-cluster-ip-range=10.0.0.0/24",
            ],
            directory / "apiserver.log",
            self._is_ready,
            env={},
        )

    def __enter__(self):
        self._etcd.start()
        try:
            self.api.start()
        except BaseException:
            self._etcd.stop()
            raise
        return self

    def __exit__(self, *_):
        self.api.stop()
        self._etcd.stop()

    def run_kubectl(self, *arguments, input=None):
        command = [self._bin_directory / "kubectl", "--kubeconfig", self.kubeconfig, *arguments]
        process = subprocess.run(
            command, input=input, capture_output=True, text=True, env={"HOME": str(self.directory)}
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    def request(self, method, path, body=None):
        """Send a request as the administrator and return the decoded reply.

        PATCH sends a merge patch. Raises `urllib.error.HTTPError` on an error status.
        """
        media_subtype = "merge-patch+json" if method == "PATCH" else "json"
        request = urllib.request.Request(
            self.url + path,
            None if body is None else json.dumps(body).encode(),
            {
                "Authorization": f"Bearer {self._token}",
                "Content-Type": f"application/{media_subtype}",
            },
            method=method,
        )
        context = ssl.create_default_context(cafile=self._ca)
        with urllib.request.urlopen(request, context=context, timeout=60) as reply:
            return json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read()

    def apply(self, *documents):
        self.run_kubectl("apply", "--server-side", "-f", "-", input=yaml.safe_dump_all(documents))

    def install_crds(self, *documents):
        """Apply `documents` (default: deploy/crds) and wait until all CRDs are established."""
        if documents:
            self.apply(*documents)
        else:
            self.run_kubectl("apply", "--server-side", "-f", DEPLOY / "crds")
        self.run_kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")

    def create_namespace(self):
        """Create a namespace and return its name.

        No garbage collector runs, so use a separate namespace for each test.
        """
        body = {"metadata": {"generateName": "test-"}}
        return self.request("POST", "/api/v1/namespaces", body)["metadata"]["name"]

    def create_kubeconfig(self, namespace, service_account):
        """Write a kubeconfig that authenticates as `service_account` and return its path."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        token = self.request("POST", path, {"spec": {}})["status"]["token"]
        return self._write_kubeconfig(f"{namespace}.{service_account}", token)

    def _is_ready(self):
        return self.request("GET", "/readyz") == b"ok"

    def _write_kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self._ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
        path = self.directory / f"{name}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path
