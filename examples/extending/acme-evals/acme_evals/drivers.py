import asyncio
from asyncio.subprocess import PIPE

from eval_pipeline import CallError, Endpoint, Reply, Request, driver


@driver("command")
async def run_command(request: Request) -> Reply:
    """Runs the agent's `command` with the query as its input."""
    arguments = request.agent.settings["command"]

    async def run_process() -> str:
        process = await asyncio.create_subprocess_exec(*arguments, stdin=PIPE, stdout=PIPE)
        try:
            output, _ = await process.communicate(request.turn.query.encode())
        finally:
            if process.returncode is None:  # timed out or interrupted
                process.kill()
                await process.wait()
        if process.returncode:
            raise CallError("Command", f"it exited with {process.returncode}", symptom="broken")
        return output.decode(errors="replace")

    # `calls.run` adds the timeout, the retries and the concurrency limit.
    endpoint = Endpoint(arguments[0], timeout=request.agent.settings.get("timeout", 60))
    text, seconds = await request.calls.run(endpoint, run_process, ceiling=request.ceiling)
    return Reply(text, latency=seconds)
