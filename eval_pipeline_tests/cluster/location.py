"""A code location without a daemon."""

import dagster as dg

from eval_pipeline.defs.cluster import build_cluster_definitions, discovery
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline_tests.defs.clock import FakeClock


class Location:
    def __init__(self, instance, tenant, monkeypatch):
        self.clock = FakeClock()
        self.instance, self.tenant, self.reload_count = instance, tenant, 0
        monkeypatch.setattr(discovery, "reload_definitions", self._reload_location)
        self.load_definitions()

    def load_definitions(self):
        self.defs = build_cluster_definitions(self.clock)

    def get_spec(self, name="smoke"):
        return SuiteSpec(name, (), self.tenant.namespace)

    def evaluate_sensor(self, name):
        [sensor] = [sensor for sensor in self.defs.sensors if sensor.name == name]
        return sensor(dg.build_sensor_context(instance=self.instance))

    def discover_suites(self):
        self.evaluate_sensor("discover_suites")

    def publish_results(self):
        self.evaluate_sensor("publish_results")

    def get_job(self, name="smoke"):
        return self.defs.resolve_job_def(self.get_spec(name).job_name)

    def run_job(self, name="smoke", **tags):
        job = self.get_job(name)
        return job.execute_in_process(instance=self.instance, tags=tags, raise_on_error=False)

    def evaluate_suite(self, name="smoke"):
        self.discover_suites()
        result = self.run_job(name)
        self.publish_results()
        return result

    def serve_requests(self):
        """Execute the runs that the request sensor returns, and return their count."""
        run_requests = self.evaluate_sensor("run_requests").run_requests
        for run_request in run_requests:
            self.run_job(**run_request.tags, **{"dagster/sensor_name": "run_requests"})
        return len(run_requests)

    def _reload_location(self, context):
        self.reload_count += 1
        self.load_definitions()
