"""Each provider's protocol, default URL and environment variables."""

from dataclasses import dataclass
from typing import Literal

Protocol = Literal["openai", "anthropic", "ollama", "litellm", "local"]


@dataclass(frozen=True)
class Provider:
    name: str  # as LiteLLM spells it in a model's prefix
    protocol: Protocol = "openai"
    url: str = ""
    url_variables: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    needs_key: bool = False
    key_header: tuple[str, str] = ("Authorization", "Bearer ")
    token_limit: str = "max_tokens"
    price_list: str = ""  # its id in genai-prices, where that differs from `name`
    host_pattern: str = ""  # matches its HTTPS hosts other than that of `url`


_PROVIDERS = (
    Provider(
        "openai",
        url="https://api.openai.com/v1",
        url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        key_variables=("OPENAI_API_KEY",),
        host_pattern=r"([\w-]+\.)?api\.openai\.com",
        needs_key=True,
        token_limit="max_completion_tokens",
    ),
    Provider(
        "azure",
        url_variables=("AZURE_API_BASE", "AZURE_OPENAI_ENDPOINT"),
        key_variables=("AZURE_API_KEY", "AZURE_OPENAI_API_KEY"),
        needs_key=True,
        key_header=("api-key", ""),
        host_pattern=(
            r"[\w-]+\.((openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)"
            r"|api\.cognitive\.microsoft\.com)"
        ),
        token_limit="max_completion_tokens",
    ),
    Provider(
        "anthropic",
        "anthropic",
        url="https://api.anthropic.com",
        url_variables=("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        key_variables=("ANTHROPIC_API_KEY",),
        needs_key=True,
        key_header=("x-api-key", ""),
    ),
    Provider(
        "gemini",
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        url_variables=("GEMINI_API_BASE",),
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        needs_key=True,
        price_list="google",
        host_pattern=r"generativelanguage\.googleapis\.com",
    ),
    Provider(
        "hosted_vllm",
        url_variables=("HOSTED_VLLM_API_BASE",),
        key_variables=("HOSTED_VLLM_API_KEY",),
        needs_key=True,
    ),
    Provider(
        "ollama",
        "ollama",
        url="http://localhost:11434",
        url_variables=("OLLAMA_API_BASE", "OLLAMA_HOST"),
        key_variables=("OLLAMA_API_KEY",),
        host_pattern=r"ollama\.com",
    ),
    Provider(
        "openai_compatible",
        url_variables=("OPENAI_COMPATIBLE_API_BASE",),
        key_variables=("OPENAI_COMPATIBLE_API_KEY",),
    ),
    Provider(
        "vertex_ai",
        "litellm",
        url_variables=("VERTEXAI_API_BASE",),
        price_list="google",
        host_pattern=r"([\w-]+-)?aiplatform\.(\w+\.rep\.)?googleapis\.com",
    ),
    Provider(
        "bedrock",
        "litellm",
        url_variables=("AWS_BEDROCK_RUNTIME_ENDPOINT",),
        price_list="aws",
        host_pattern=(
            r"(vpce-[\w-]+\.)?bedrock-runtime(-fips)?\.[a-z]{2}(-[a-z]+)+-\d\.(vpce\.)?amazonaws\.com"
        ),
    ),
    Provider(
        "watsonx",
        "litellm",
        url_variables=("WATSONX_API_BASE", "WATSONX_URL"),
        key_variables=("WATSONX_API_KEY", "WATSONX_APIKEY"),
        host_pattern=r"[\w.-]+\.ml\.cloud\.ibm\.com",
    ),
    Provider("local", "local"),
)
PROVIDERS = {provider.name: provider for provider in _PROVIDERS}
PROVIDERS |= {
    "vertex": PROVIDERS["vertex_ai"],
    "aiohttp_openai": PROVIDERS["openai"],  # LiteLLM would read its replies with no size limit
    "vllm": PROVIDERS["hosted_vllm"],
    "ollama_chat": PROVIDERS["ollama"],
}


def find_provider(name: str, *, embedding: bool = False) -> Provider:
    """Return the provider called `name`. A name that is not in PROVIDERS uses LiteLLM."""
    name = name.strip().lower()
    if embedding and name == "huggingface":
        return PROVIDERS["local"]
    return PROVIDERS.get(name) or Provider(
        name, "litellm", url_variables=(f"{name.upper()}_API_BASE",)
    )
