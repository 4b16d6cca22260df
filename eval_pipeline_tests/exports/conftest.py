import pytest

from eval_pipeline_tests.exports.helpers import BlockingHandler, handle_agent_request


@pytest.fixture(autouse=True)
def use_manual_clock(clock):
    """Shorten the retry delays, and keep timeouts from expiring on a loaded machine."""


@pytest.fixture
def agent(server):
    server.handler = handle_agent_request
    return server


@pytest.fixture
def gate(server):
    server.handler = BlockingHandler()
    return server.handler
