"""The sensor that detects changed manifests. It is separate so that S3 cannot block discovery."""

import dagster as dg

from eval_pipeline.cluster.api import KubernetesApi
from eval_pipeline.cluster.bucket import ReportsBucket, fetch_deployed_fingerprint
from eval_pipeline.cluster.discovery import ClusterSnapshot
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.status import get_stored_result, write_status
from eval_pipeline.cluster.target import Target
from eval_pipeline.defs.cluster.ticks import process_items


def build_manifest_sensor(api: KubernetesApi, operator: OperatorConfig) -> dg.SensorDefinition:
    bucket = operator.variables.reports_bucket
    # The ETag and resource versions last checked, by suite. Unchanged manifests are not downloaded.
    checked_versions: dict[str, list[str]] = {}

    def check_manifest(target: Target) -> None:
        versions = [
            ReportsBucket.from_name(bucket).fetch_manifest_etag(target),
            *target.resource_versions,
        ]
        if checked_versions.get(target.title) != versions:
            write_status(api, target, operator, deployed=fetch_deployed_fingerprint(target, bucket))
            checked_versions[target.title] = versions

    @dg.sensor(
        name="watch_manifests",
        minimum_interval_seconds=30,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def watch_manifests() -> dg.SkipReason:
        """Clears the phase `Passed` of a suite whose manifest has changed since it passed."""
        watched = list(
            filter(_is_watched, ClusterSnapshot(api, operator.variables).targets.values())
        )
        if errors := process_items(watched, check_manifest):
            raise dg.Failure("\n".join(dict.fromkeys(errors)))
        return dg.SkipReason(f"{len(watched)} manifests.")

    return watch_manifests


def _is_watched(target: Target) -> bool:
    result = get_stored_result(target.suite) if target.manifest_name else None
    return bool(result and target.matches_resources(result.fingerprint))
