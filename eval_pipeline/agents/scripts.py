"""Setup, verify and cleanup scripts."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
from pathlib import Path

from eval_pipeline.model import Failure
from eval_pipeline.transport.secrets import scrub_secrets

SCRIPT_TIMEOUT_SECONDS = 300.0
LOGGED_BYTES = 4000

log = logging.getLogger(__name__)


async def run_script(
    path: str, case_id: str = "", conversation_id: str | None = None
) -> int | Failure:
    """Run the script in its directory, without a shell; return its exit code or a Failure.

    The script receives `case_id` and `conversation_id` as environment variables.
    """
    ids = {"EVAL_PIPELINE_CASE_ID": case_id, "EVAL_PIPELINE_CONVERSATION_ID": conversation_id or ""}
    environment = os.environ | {name: value.replace("\0", "") for name, value in ids.items()}
    # Output goes to a file, because a background child would keep a pipe open indefinitely.
    with tempfile.TemporaryFile() as output:
        try:
            process = await asyncio.create_subprocess_exec(
                path,
                cwd=Path(path).parent,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return Failure("Script", f"{path} could not start: {error.strerror}")
        try:
            async with asyncio.timeout(SCRIPT_TIMEOUT_SECONDS):
                code = await process.wait()
        except TimeoutError:
            return Failure("Script", f"{path} did not finish in {SCRIPT_TIMEOUT_SECONDS:g} s")
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - LOGGED_BYTES))
        log.debug(
            "%s exited %d: %s", path, code, scrub_secrets(output.read().decode(errors="replace"))
        )
        return code
