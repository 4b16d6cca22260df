"""The operator's configuration of a code location, from the `EVAL_PIPELINE_*` variables."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from eval_pipeline.cluster.scoring_config import compute_scoring_digest
from eval_pipeline.cluster.url_allow_list import validate_url_pattern
from eval_pipeline.formats.cron import parse_duration
from eval_pipeline.formats.documents import Document, read_document
from eval_pipeline.formats.export_settings import read_export_settings
from eval_pipeline.formats.settings import Settings, read_settings
from eval_pipeline.formats.validation import LenientModel, validate
from eval_pipeline.model import InputError

PREFIX = "EVAL_PIPELINE_"
DEFAULT_GATEWAY_PATTERN = "http://{platform}-gateway.tenants-{platform}.svc.cluster.local:8080"


def _split_words(text: str) -> list[str]:
    return text.replace(",", " ").split()


WordList = Annotated[tuple[str, ...], BeforeValidator(_split_words)]
UrlPatterns = Annotated[
    tuple[Annotated[str, AfterValidator(validate_url_pattern)], ...], BeforeValidator(_split_words)
]
Duration = Annotated[timedelta, BeforeValidator(parse_duration)]


def _define_variable(name: str, **constraints: Any) -> Any:
    return Field(alias=PREFIX + name, **constraints)


class OperatorVariables(LenientModel):
    reports_bucket: Annotated[
        str | None, _define_variable("REPORTS_BUCKET", pattern=r"^[\w.-]+$")
    ] = None
    store: Annotated[str | None, _define_variable("STORE")] = None
    system_config: Annotated[str | None, _define_variable("SYSTEM_CONFIG")] = None
    plugins: Annotated[WordList, _define_variable("PLUGINS")] = ()
    shard: Annotated[str, _define_variable("SHARD", pattern=r"^[a-z][a-z0-9-]*$")] = "all"
    namespaces: Annotated[WordList, _define_variable("NAMESPACES")] = ()
    shared_namespaces: Annotated[WordList, _define_variable("SHARED_NAMESPACES")] = ()
    selector: Annotated[str, _define_variable("SELECTOR")] = ""
    shadow: Annotated[bool, _define_variable("SHADOW")] = False
    gateways: Annotated[UrlPatterns, _define_variable("GATEWAYS")] = (DEFAULT_GATEWAY_PATTERN,)
    candidates: Annotated[UrlPatterns, _define_variable("CANDIDATES")] = ()
    tenant_namespace: Annotated[str, _define_variable("TENANT_NAMESPACE")] = "tenants-{platform}"
    run_deadline: Annotated[Duration, _define_variable("RUN_DEADLINE")] = timedelta(hours=4)


@dataclass(frozen=True)
class OperatorConfig:
    """The operator's environment variables and system config."""

    variables: OperatorVariables
    system: Document | None
    settings: Settings
    scoring_digest: str = ""  # of the configuration that decides a score

    @classmethod
    def from_environment(cls) -> Self:
        """Read the variables and the system config. Raise InputError if either is invalid."""
        environment = {name: value for name, value in os.environ.items() if value}
        variables = validate(Document("the environment", environment), OperatorVariables)
        if f"{variables.store}/".startswith(f"s3://{variables.reports_bucket}/"):
            raise InputError(
                f"{PREFIX}STORE must not be in the reports bucket, where any prefix can become a "
                "tenant's: the store holds every tenant's transcripts"
            )
        system = read_document(variables.system_config) if variables.system_config else None
        # validated at load time, so that errors reach the operator and not a tenant
        read_export_settings(system)
        settings = read_settings(system)
        return cls(variables, system, settings, compute_scoring_digest(system, variables.plugins))
