"""A real S3 server: MinIO."""

import os
import urllib.request

import boto3

from eval_pipeline_tests.support.programs import ServerProcess, find_free_port, install_environment


class Minio(ServerProcess):
    """Accepts the dummy keys that `conftest.py` sets. boto3 finds it through AWS_ENDPOINT_URL."""

    def __init__(self, directory):
        address = f"127.0.0.1:{find_free_port()}"
        self.url = f"http://{address}"
        command = [
            install_environment("minio", "minio-server") / "minio",
            "server",
            directory / "minio",
        ]
        super().__init__(
            [*command, "--address", address, "--certs-dir", directory / "certs", "--quiet"],
            directory / "minio.log",
            lambda: urllib.request.urlopen(f"{self.url}/minio/health/cluster").status == 200,
            env={
                "HOME": str(directory),
                "PATH": os.environ["PATH"],
                "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
                "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
        )

    def create_client(self):
        return boto3.Session().client("s3", endpoint_url=self.url)
