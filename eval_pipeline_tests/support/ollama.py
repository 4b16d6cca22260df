"""A real Ollama server, with the same small model as `llama` and its cloud features off."""

import subprocess

from eval_pipeline_tests.support.llama import prepare_weights
from eval_pipeline_tests.support.programs import (
    ServerProcess,
    find_free_port,
    install_environment,
    is_listening,
)


class Ollama(ServerProcess):
    model = "smol"

    def __init__(self, directory):
        self._executable, port = (
            install_environment("ollama", "ollama * cpu*") / "ollama",
            find_free_port(),
        )
        self.url, self._modelfile = f"http://127.0.0.1:{port}", directory / "Modelfile"
        self._environment = {
            "HOME": str(directory),
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
        }
        super().__init__(
            [self._executable, "serve"],
            directory / "ollama.log",
            lambda: is_listening(port) and self._add_model(),
            env=self._environment,
        )

    def _add_model(self):
        self._modelfile.write_text(f"FROM {prepare_weights()}\n")
        command = [self._executable, "create", self.model, "-f", self._modelfile]
        return subprocess.run(command, env=self._environment, check=True, capture_output=True)
