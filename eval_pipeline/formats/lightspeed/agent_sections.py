"""The sections of the system config that describe agents."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, SkipValidation

from eval_pipeline.formats.lightspeed.fields import (
    NameList,
    NonBlankString,
    NonNegativeInt,
    Seconds,
    Section,
)
from eval_pipeline.formats.lightspeed.judge_sections import CacheSection
from eval_pipeline.formats.validation import FreeForm, NonEmptyString

EndpointType = Literal[
    "streaming", "query", "infer", "responses", "openai", "anthropic", "openai_responses", "a2a"
]


class McpServer(Section):
    env_var: NonEmptyString
    header_name: NonEmptyString | None = None


class McpHeaders(Section):
    enabled: bool = True
    servers: dict[str, McpServer] = {}


class ConnectionSection(CacheSection):
    description: str | None = None
    api_base: str = "http://localhost:8080"
    api_key_env: NonEmptyString | None = None
    timeout: Seconds = 300
    num_retries: NonNegativeInt = 3
    ssl_verify: bool = True
    ssl_cert_file: str | None = None
    model: str | None = None
    system_prompt: str | None = None


class HttpAgent(ConnectionSection):
    type: Literal["http_api"] = "http_api"
    version: NonEmptyString = "v1"
    endpoint_type: EndpointType = "streaming"
    provider: str | None = None
    extra_request_params: FreeForm | None = None
    no_tools: bool | None = None
    mcp_headers: McpHeaders | None = None


class Api(HttpAgent):
    """The legacy single agent, used when there is no `agents` section."""

    enabled: bool = True


class ProposalAgent(CacheSection):
    """An agent that is driven through AgenticRun resources."""

    type: Literal["proposal", "openshift_agentic_run"] = "proposal"
    description: str | None = None
    namespace: NonBlankString | None = None
    agent_ref: NonEmptyString | None = None
    auto_approve: bool = True
    cleanup_proposals: bool = True
    cleanup_openshift_agentic_runs: bool = True
    timeout: Seconds = 900
    cli_timeout: Seconds = 30
    poll_interval: Seconds = 2


class FunctionAgent(CacheSection):
    """A Python function. Paths are relative to the file that names them."""

    type: Literal["function"] = "function"
    description: str | None = None
    function: NonBlankString | None = None
    python: NonBlankString | None = None
    timeout: Seconds = 300
    model: str | None = None


class CustomAgent(ConnectionSection):
    """An agent whose `type` is a user-defined driver. All its keys become the driver's settings."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[
        str,
        Field(
            json_schema_extra={
                "not": {"enum": ["http_api", "proposal", "openshift_agentic_run", "function"]}
            }
        ),
    ] = ""


AgentDefinition = HttpAgent | ProposalAgent | FunctionAgent | CustomAgent
AGENT_MODELS_BY_TYPE: dict[str, type[AgentDefinition]] = {
    "http_api": HttpAgent,
    "function": FunctionAgent,
    "proposal": ProposalAgent,
    "openshift_agentic_run": ProposalAgent,
}


class DefaultAgents(Section):
    agent: NameList | None = None
    agent_config: dict[str, Any] | None = None
    repeat: Annotated[int, Field(ge=1, le=1000)] = 1
    parallel: bool = False


class Agents(Section):
    """The agents under test. Any other key defines an agent of that name."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, SkipValidation[AgentDefinition]]

    enabled: bool = True
    default: DefaultAgents = Field(default_factory=DefaultAgents)
    agents: dict[str, SkipValidation[AgentDefinition]] = {}
