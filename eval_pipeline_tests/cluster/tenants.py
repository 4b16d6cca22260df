"""A tenant's resources in a real API server."""

import json

from eval_pipeline.cluster.api import FLEETS, GATEWAYS, PLATFORMS, REQUESTS, SUITES, VERSION
from eval_pipeline_tests.support.suites import make_echo_cases, make_evalsuite_documents

READY = {"status": {"phase": "Ready"}}


class Tenant:
    """A namespace with a Ready Platform of the same name, a fleet and a gateway."""

    def __init__(self, kube, url, s3=None, reports=None, platform=None):
        self.kube, self._url, self._s3, self.reports = kube, url, s3, reports
        self.namespace = kube.create_namespace()
        self.platform = platform or self.namespace
        self.title = f"{self.namespace}/smoke"
        gateway, fleet, _ = self._build_documents([])
        self.create(GATEWAYS, gateway)
        self.create(FLEETS, fleet | READY)
        kind = {"apiVersion": f"{PLATFORMS.group}/{VERSION}", "kind": "Platform"}
        self.create(PLATFORMS, kind | {"metadata": {"name": self.platform}} | READY)

    def add_suite(self, cases=None, **options):
        cases = [] if "casesFromManifest" in options else cases or make_echo_cases(2)
        return self.create(SUITES, self._build_documents(cases, **options)[2])

    def put_manifest(self, cases, name="cases.json"):
        key = f"{self.platform}/manifests/{name}"
        self._s3.put_object(Bucket=self.reports, Key=key, Body=json.dumps(cases))

    def delete_manifest(self):
        self._s3.delete_object(Bucket=self.reports, Key=f"{self.platform}/manifests/cases.json")

    def read_reports(self):
        """Return the content of every object under the Platform's `runs/` prefix, by key."""
        listing = self._s3.list_objects_v2(Bucket=self.reports, Prefix=f"{self.platform}/runs/")
        keys = [item["Key"] for item in listing.get("Contents", ())]
        return {k: self._s3.get_object(Bucket=self.reports, Key=k)["Body"].read() for k in keys}

    def read_scores(self):
        return [
            json.loads(c) for key, c in self.read_reports().items() if key.endswith("/score.json")
        ]

    def get_status(self, name="smoke"):
        return self.get(SUITES, name).get("status", {})

    def get_condition(self, condition_type, name="smoke"):
        return next(
            (c for c in self.get_status(name).get("conditions", ()) if c["type"] == condition_type),
            {},
        )

    def list_requests(self):
        return self.kube.request("GET", self._build_path(REQUESTS))["items"]

    def create(self, kind, body):
        return self.kube.request("POST", self._build_path(kind), body)

    def get(self, kind, name):
        return self.kube.request("GET", self._build_path(kind, name))

    def patch(self, kind, name, **patch):
        return self.kube.request("PATCH", self._build_path(kind, name), patch)

    def delete(self, kind, name):
        self.kube.request("DELETE", self._build_path(kind, name))

    def _build_path(self, kind, *name):
        return "/".join(
            [f"/apis/{kind.group}/{VERSION}/namespaces", self.namespace, kind.plural, *name]
        )

    def _build_documents(self, cases, **options):
        documents = make_evalsuite_documents(self._url, cases, **options)
        for document in documents:
            document["spec"]["platformRef"] = {"name": self.platform}
        documents[2]["spec"]["platformRef"] |= options.get("platformRef", {})
        return documents
