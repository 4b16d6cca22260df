"""The Kubernetes requests of one AgenticRun."""

import asyncio
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from eval_pipeline.model import InputError, Json
from eval_pipeline.model.errors import NotLoggedInError
from eval_pipeline.model.text import parse_json
from eval_pipeline.transport.errors import CallError, build_status_error
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, register_secret, scrub_secrets

GROUP, VERSION = "agentic.openshift.io", "v1alpha1"


def load_api_client() -> client.ApiClient:
    """Return a client for the cluster that kubectl would use. Raises InputError if none."""
    kubeconfig = os.environ.get("KUBECONFIG")
    paths = [Path(path).expanduser() for path in (kubeconfig or "~/.kube/config").split(os.pathsep)]
    files = {str(path.absolute()): path.stat().st_mtime_ns for path in paths if path.is_file()}
    if not files and (kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ):
        search_path = os.pathsep.join(map(str, paths))
        raise NotLoggedInError(
            f"there is no kubeconfig at {search_path}; log in, or set KUBECONFIG"
        )
    return _load_client(tuple(files.items()))


@functools.lru_cache(1)
def _load_client(files: tuple[tuple[str, int], ...]) -> client.ApiClient:
    """Build a client from `files`. Their modification times invalidate the cache after a login."""
    settings, paths = client.Configuration(), os.pathsep.join(path for path, _ in files)
    try:
        if files:
            config.load_kube_config(paths, client_configuration=settings, persist_config=False)
        else:
            config.load_incluster_config(settings)
    except yaml.YAMLError:  # its message would quote the file, tokens included
        raise InputError(f"the kubeconfig {paths} is not valid YAML") from None
    except (config.ConfigException, OSError, TypeError, ValueError) as error:
        raise InputError(f"the kubeconfig {paths} cannot be used: {error}") from None
    for header in settings.api_key.values():
        register_secret(header.rpartition(" ")[2])
    settings.retries = 0
    settings.connection_pool_maxsize = 128
    return client.ApiClient(settings)


class AgenticRunApi:
    """One run's custom objects. Each method raises CallError if its request fails.

    Requests run in order on one thread, so a deletion cannot overtake a cancelled creation.
    """

    def __init__(self, namespace: str, timeout: float) -> None:
        self._api = client.CustomObjectsApi(load_api_client())
        self._namespace, self._timeout = namespace, timeout
        self._thread = ThreadPoolExecutor(1, "agentic-run")
        self.host: str = self._api.api_client.configuration.host

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def apply_object(self, kind: str, name: str, spec: Json) -> None:
        """Create the object, or patch it if an earlier attempt or the operator created it."""
        plural, metadata = kind.lower() + "s", {"name": name, "namespace": self._namespace}
        body = {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind, "metadata": metadata}
        try:
            await self._submit_request(
                "create", plural, body | {"spec": spec}, field_validation="Strict"
            )
        except CallError as error:
            if error.status != 409:
                raise
            await self._submit_request(
                "patch", plural, name, {"spec": spec}, field_validation="Strict"
            )

    async def get_status(self, plural: str, name: str) -> Json:
        status = (await self._submit_request("get", plural, name)).get("status")
        return status if isinstance(status, dict) else {}

    async def delete_object(self, plural: str, name: str) -> None:
        """Delete the object if it exists. The request is sent even if the caller is cancelled."""
        try:
            await asyncio.shield(self._submit_request("delete", plural, name))
        except CallError as error:
            if not is_not_found(error, name):
                raise

    def _submit_request(self, verb: str, *arguments: Any, **options: str) -> asyncio.Future[Json]:
        send = functools.partial(self._send_request, verb, *arguments, **options)
        return asyncio.get_running_loop().run_in_executor(self._thread, send)

    def _send_request(self, verb: str, *arguments: Any, **options: str) -> Json:
        method = getattr(self._api, f"{verb}_namespaced_custom_object")
        try:
            response = method(
                GROUP,
                VERSION,
                self._namespace,
                *arguments,
                _request_timeout=self._timeout,
                _preload_content=False,
                **options,
            )
            body: Json = parse_json(scrub_secrets(response.data.decode(), MIN_LENGTH_IN_REPLIES))
            return body
        except client.ApiException as error:
            raise _convert_api_error(error) from None
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            connect_errors = urllib3.exceptions.ConnectTimeoutError | urllib3.exceptions.SSLError
            raise CallError(
                "Network",
                scrub_secrets(f"{self.host}: {cause}"),
                symptom="unreachable" if isinstance(cause, connect_errors) else "broken",
            ) from None


def is_not_found(error: CallError, name: str) -> bool:
    """Return whether the object `name` does not exist. A starting server's 404 omits the name."""
    return error.status == 404 and name in error.failure.message


def _convert_api_error(error: client.ApiException) -> CallError:
    """Convert `error` to a CallError that leaves the case unknown: the agent is not at fault."""
    try:
        message = parse_json(error.body)["message"]
    except ValueError, KeyError, TypeError:
        message = f"{error.body.strip()} (is {GROUP}/{VERSION} served there?)"
    http_error = build_status_error(error.status, scrub_secrets(message), error.headers)
    return CallError(
        http_error.failure.kind,
        http_error.failure.message,
        symptom=http_error.symptom,
        status=http_error.status,
        retry_after=http_error.retry_after,
    )
