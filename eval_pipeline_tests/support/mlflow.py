"""A real MLflow server, in a separate environment because it requires an older pyarrow."""

import os
import signal
from pathlib import Path
from urllib.request import urlopen

from eval_pipeline_tests.support.programs import ServerProcess, find_free_port, install_environment


class Mlflow(ServerProcess):
    def __init__(self, directory):
        bin_directory, port, directory = (
            install_environment("mlflow", "mlflow>=3.7,<4"),
            find_free_port(),
            Path(directory),
        )
        self.url = f"http://127.0.0.1:{port}"
        command = [bin_directory / "mlflow", "server", "--host", "127.0.0.1", "--port", port]
        command += ["--workers", 1, "--backend-store-uri", f"sqlite:///{directory}/mlflow.db"]
        environment = os.environ | {
            "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        super().__init__(
            command,
            directory / "mlflow.log",
            self._is_ready,
            stop_signal=signal.SIGKILL,
            env=environment,
            cwd=directory,
        )

    def _is_ready(self):
        with urlopen(f"{self.url}/health", timeout=60):
            return True
