"""A real PostgreSQL server."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from eval_pipeline_tests.support.programs import ServerProcess, find_free_port, install_environment


class Postgres(ServerProcess):
    """User and database `postgres`; any password is accepted."""

    def __init__(self):
        bin_directory = install_environment("postgres", "postgresql")
        self.port = find_free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._directory = Path(tempfile.mkdtemp(prefix="postgres-"))
        popen_options = {"cwd": self._directory}
        if os.geteuid() == 0:  # PostgreSQL does not start as root
            shutil.chown(self._directory, "nobody")
            popen_options["user"] = "nobody"
        data = ["-D", self._directory / "data"]
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [bin_directory / "initdb", *data, *options],
            check=True,
            capture_output=True,
            **popen_options,
        )
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off"]
        probe = [bin_directory / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        super().__init__(
            [bin_directory / "postgres", *data, "-p", self.port, *(f"--{s}" for s in settings)],
            self._directory / "postgres.log",
            lambda: subprocess.run(probe).returncode == 0,
            stop_signal=signal.SIGINT,
            **popen_options,
        )

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)
