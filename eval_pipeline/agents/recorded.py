"""The driver for offline scoring, where the cases contain the replies."""

from msgspec.structs import replace

from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.model import Reply
from eval_pipeline.model.suite import RECORDED_DRIVER


@driver(RECORDED_DRIVER)
async def get_recorded_reply(request: Request) -> Reply:
    return replace(request.turn.supplied or Reply(), recorded=True)
