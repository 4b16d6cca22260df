"""EvalRequests, which start a run without permission to edit the suite and receive its result."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from eval_pipeline.cluster.api import (
    REQUESTS,
    VERSION,
    KubernetesApi,
    format_timestamp,
    get_field,
    get_namespaced_name,
)
from eval_pipeline.cluster.resolution import Candidate
from eval_pipeline.cluster.result import RunResult, sanitize_message
from eval_pipeline.cluster.settings import OperatorVariables
from eval_pipeline.cluster.target import get_platform_name
from eval_pipeline.model import Json

OPEN_PHASES = (None, "Waiting", "Running")
REQUEST_RETENTION = timedelta(days=1)  # the age at which a closed request is deleted


@dataclass(frozen=True)
class EvalRequest:
    resource: Json

    @classmethod
    def create(
        cls,
        api: KubernetesApi,
        suite: tuple[str, str],
        start_timeout: timedelta,
        candidate: Candidate | None = None,
        namespace: str | None = None,
    ) -> EvalRequest:
        """Create a request for `suite`, given as (namespace, name).

        It expires if no run is launched within `start_timeout`. `namespace` defaults to the
        suite's.
        """
        spec: Json = {
            "suiteRef": {"namespace": suite[0], "name": suite[1]},
            "startWithinSeconds": max(1, int(start_timeout.total_seconds())),
        }
        if candidate:
            spec["candidate"] = {"endpoint": candidate.endpoint, "api": candidate.api}
        body = {
            "apiVersion": f"{REQUESTS.group}/{VERSION}",
            "kind": "EvalRequest",
            "metadata": {"generateName": f"{suite[1][:50].rstrip('.-')}-"},
            "spec": spec,
        }
        return cls(api.create(REQUESTS, namespace or suite[0], body))

    @classmethod
    def read(cls, api: KubernetesApi, key: str) -> EvalRequest | None:
        """Return the request with `key`, or None if it was deleted or recreated."""
        namespace, name, _ = key.split("/")
        resource = api.get(REQUESTS, namespace, name)
        return cls(resource) if resource and cls(resource).key == key else None

    @property
    def key(self) -> str:
        return "{namespace}/{name}/{uid}".format_map(self.resource["metadata"])

    @property
    def suite(self) -> tuple[str, str]:
        reference = self.resource["spec"]["suiteRef"]
        return reference.get("namespace") or get_namespaced_name(self.resource)[0], reference[
            "name"
        ]

    @property
    def candidate(self) -> Candidate | None:
        candidate_spec = self.resource["spec"].get("candidate")
        return (
            Candidate(candidate_spec["endpoint"], candidate_spec.get("api"))
            if candidate_spec
            else None
        )

    @property
    def status(self) -> Json:
        return get_field(self.resource, "status") or {}

    @property
    def is_open(self) -> bool:
        return self.status.get("phase") in OPEN_PHASES

    def get_age(self, now: float) -> timedelta:
        created = self.resource["metadata"]["creationTimestamp"]
        return datetime.fromtimestamp(now, UTC) - datetime.fromisoformat(created)

    @property
    def start_timeout(self) -> timedelta:
        return timedelta(seconds=self.resource["spec"]["startWithinSeconds"])

    def is_authorized_for(self, suite: Json, variables: OperatorVariables) -> bool:
        """Return whether the request is in the suite's namespace or its tenant namespace."""
        tenant_namespace = variables.tenant_namespace.replace(
            "{platform}", get_platform_name(suite)
        )
        return get_namespaced_name(self.resource)[0] in (
            get_namespaced_name(suite)[0],
            tenant_namespace,
        )

    def update_status(self, api: KubernetesApi, phase: str, message: str, **fields: str) -> None:
        """Set the status of an open request. Raise ConflictError if it was modified."""
        status = {"phase": phase, "message": sanitize_message(message), **fields}
        if self.is_open and status != self.status:
            api.patch_status(REQUESTS, self.resource, status)

    def write_result(self, api: KubernetesApi, result: RunResult) -> None:
        """Close the request with `result`."""
        self.update_status(
            api,
            result.reason,
            result.message,
            evaluation=result.evaluation,
            fingerprint=result.fingerprint,
            score=result.score,
            reportUrl=result.report_url,
            collectedAt=format_timestamp(result.collected_at),
        )
