"""A client for the custom resources in the Kubernetes API, and accessors for their fields."""

import functools
import json
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import tenacity
from kubernetes.client import ApiException, CustomObjectsApi
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError

from eval_pipeline.agents.agentic_run_api import load_api_client
from eval_pipeline.model import EvalPipelineError, Json

VERSION = "v1alpha1"
TIMEOUT_SECONDS = 5, 20  # connect timeout, read timeout
RETRY_DELAYS_SECONDS = 0.2, 0.5, 1.0
MAX_RETRY_AFTER_SECONDS = 4  # caps the delay that a Retry-After header requests


class ResourceKind(NamedTuple):
    group: str
    plural: str


SUITES = ResourceKind("governance.nanohype.dev", "evalsuites")
PLATFORMS = ResourceKind("platform.nanohype.dev", "platforms")
FLEETS = ResourceKind("agents.nanohype.dev", "agentfleets")
GATEWAYS = ResourceKind("agents.nanohype.dev", "modelgateways")
REQUESTS = ResourceKind("eval-pipeline.internal", "evalrequests")


class ClusterError(EvalPipelineError):
    """The API server is unreachable or rejected a request. It never means "not found"."""


class ConflictError(ClusterError):
    """The object was modified or deleted after it was read."""


class KubernetesApi:
    """Authenticates with the kubeconfig if there is one, else with the pod's ServiceAccount.

    Every method raises ClusterError if its request fails. `sleep` waits between retries.
    """

    def __init__(self, sleep: Callable[[float], None] = time.sleep) -> None:
        self._sleep = sleep
        self._objects = CustomObjectsApi(load_api_client())

    def get(self, kind: ResourceKind, namespace: str, name: str) -> Json | None:
        """Return the object, or None if it does not exist."""
        try:
            return self._send_request(
                "get", kind, self._objects.get_namespaced_custom_object, namespace, name=name
            )
        except ConflictError:
            return None

    def list(
        self, kind: ResourceKind, namespace: str | None = None, **selectors: str
    ) -> list[Json]:
        """Return the objects in `namespace`, or in all namespaces if it is None."""
        objects = self._objects
        call = (
            objects.list_namespaced_custom_object
            if namespace
            else objects.list_cluster_custom_object
        )
        return list(self._send_request("list", kind, call, namespace, **selectors)["items"])

    def create(self, kind: ResourceKind, namespace: str, body: Json) -> Json:
        call = self._objects.create_namespaced_custom_object
        return self._send_request("create", kind, call, namespace, body=body)

    def delete(self, kind: ResourceKind, resource: Json) -> None:
        """Delete `resource`. Raise Conflict if it was already deleted or recreated."""
        namespace, name = get_namespaced_name(resource)
        body = {"preconditions": {"uid": resource["metadata"]["uid"]}}
        call = self._objects.delete_namespaced_custom_object
        self._send_request("delete", kind, call, namespace, name=name, body=body)

    def patch_status(self, kind: ResourceKind, resource: Json, status: Json) -> None:
        """Merge `status` into `resource`. Raise Conflict if it was modified after it was read."""
        namespace, name = get_namespaced_name(resource)
        version = {"resourceVersion": resource["metadata"]["resourceVersion"]}
        call = self._objects.patch_namespaced_custom_object_status
        self._send_request(
            "patch", kind, call, namespace, name=name, body={"metadata": version, "status": status}
        )

    def _send_request(
        self,
        verb: str,
        kind: ResourceKind,
        call: Callable[..., Any],
        namespace: str | None,
        **options: Any,
    ) -> Json:
        options |= {"namespace": namespace} if namespace else {}
        options |= {"_preload_content": False, "_request_timeout": TIMEOUT_SECONDS}
        error_prefix = f"cannot {verb} {kind.plural}" + (f" in {namespace}" if namespace else "")
        send = functools.partial(call, version=VERSION, **kind._asdict(), **options)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: _is_retryable(error, verb)),
            stop=tenacity.stop_after_attempt(len(RETRY_DELAYS_SECONDS) + 1),
            wait=_compute_retry_delay,
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return dict(json.loads(retrying(lambda: send().data)))
        except ApiException as error:
            raise _convert_api_error(error_prefix, error) from None
        except (HTTPError, ValueError) as error:
            raise ClusterError(
                f"{error_prefix}: the API server is not answering ({error})"
            ) from None


def _is_retryable(error: BaseException, verb: str) -> bool:
    """A 429 means that the request was not executed. After other errors only a read is safe."""
    is_read = verb in ("get", "list")
    if isinstance(error, ApiException):
        return bool(error.status == 429 or (is_read and error.status >= 500))
    # ProtocolError: the server or its load balancer closed a keep-alive connection.
    cause = error.reason if isinstance(error, MaxRetryError) else error
    return is_read and isinstance(cause, ProtocolError)


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    if not isinstance(error, ApiException):
        return 0  # the next attempt opens a new connection
    retry_after = error.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return min(int(retry_after), MAX_RETRY_AFTER_SECONDS)
    return tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS_SECONDS))(state)


def _convert_api_error(error_prefix: str, error: Any) -> ClusterError:
    try:
        status = json.loads(error.body)
    except TypeError, ValueError:
        status = {}
    message = f"{error_prefix}: {get_field(status, 'message') or error.reason}"
    # A 404 without an object name means that the API server does not serve the kind.
    if error.status == 409 or (error.status == 404 and get_field(status, "details", "name")):
        return ConflictError(message)
    hint = "; is its CRD installed?" if error.status == 404 else ""
    return ClusterError(message + hint)


def get_field(node: Any, *key_path: str) -> Any:
    """Return the value at `key_path`, or None. A tenant's object can have any structure."""
    for key in key_path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def get_list_field(node: Any, *key_path: str) -> list[Any]:
    """Return the list at `key_path`, or an empty list if the value is not a list."""
    value = get_field(node, *key_path)
    return value if isinstance(value, list) else []


def get_namespaced_name(resource: Json) -> tuple[str, str]:
    return resource["metadata"]["namespace"], resource["metadata"]["name"]


def format_timestamp(time_point: datetime) -> str:
    """Format `time_point` as Kubernetes does: RFC 3339, in UTC and whole seconds."""
    return f"{time_point.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
