"""A real MySQL server."""

import contextlib
import getpass
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pymysql

from eval_pipeline_tests.support.programs import ServerProcess, find_free_port, install_environment


class Mysql(ServerProcess):
    """User `root`, with no password."""

    def __init__(self):
        server = install_environment("mysql", "mysql-server") / "mysqld"
        self.port = find_free_port()
        self.url = f"mysql+pymysql://root@127.0.0.1:{self.port}"
        self._directory = Path(tempfile.mkdtemp(prefix="mysql-"))  # Unix socket paths must be short
        command = [server, "--no-defaults", f"--user={getpass.getuser()}"]
        command += [f"--datadir={self._directory / 'data'}", "--innodb-flush-method=nosync"]
        command += ["--innodb-redo-log-capacity=8M", "--performance-schema=OFF", "--skip-log-bin"]
        subprocess.run([*command, "--initialize-insecure"], check=True, capture_output=True)
        command += ["--bind-address=127.0.0.1", f"--port={self.port}", "--mysqlx=OFF"]
        command += [f"--socket={self._directory / 'socket'}"]
        super().__init__(
            command, self._directory / "mysql.log", self._is_ready, stop_signal=signal.SIGKILL
        )

    def _is_ready(self):
        with contextlib.suppress(pymysql.OperationalError):
            pymysql.connect(host="127.0.0.1", port=self.port, user="root").close()
            return True

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)
