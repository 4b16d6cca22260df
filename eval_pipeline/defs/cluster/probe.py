"""A code server's liveness probe: `python -m eval_pipeline.defs.cluster.probe PORT`.

Dagster's health check succeeds after a failed load, when no sensor is left to request a reload.
"""

import sys

from dagster import deserialize_value

# Private: Dagster has no public client for a code server.
from dagster._grpc.client import DagsterGrpcClient
from dagster._grpc.types import ListRepositoriesResponse

if __name__ == "__main__":
    reply = deserialize_value(DagsterGrpcClient(port=int(sys.argv[1])).list_repositories())
    sys.exit(0 if isinstance(reply, ListRepositoriesResponse) else str(reply))
