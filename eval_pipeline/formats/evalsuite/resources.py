"""Models of the Kubernetes resources, limited to the fields that an evaluation reads."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from eval_pipeline.formats.cron import parse_schedule
from eval_pipeline.formats.validation import (
    LenientModel,
    NonEmptyString,
    StrictModel,
    Threshold,
    Url,
)
from eval_pipeline.model.suite import DEFAULT_THRESHOLD

_MANIFEST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*\.json")


def _validate_manifest_name(name: str) -> str:
    if name and (not _MANIFEST_NAME.fullmatch(name) or ".." in name):
        raise ValueError(f"must be a bare file name such as cases.json, not {name!r}")
    return name


def _validate_schedule(text: str) -> str:
    if text.strip():
        parse_schedule(text)
    return text.strip()


Api = Literal["OpenAI", "Anthropic"]
_EmptyIfNull = BeforeValidator(lambda value: value or {})


class Metadata(LenientModel):
    name: NonEmptyString
    namespace: str | None = None
    annotations: Annotated[dict[str, str], _EmptyIfNull] = {}


class Reference(StrictModel):
    name: NonEmptyString


class EvalSuiteSpec(StrictModel):
    platformRef: Reference
    agentFleetRef: Reference
    schedule: Annotated[str, AfterValidator(_validate_schedule)] | None = None
    passThreshold: Threshold = DEFAULT_THRESHOLD
    casesFromManifest: Annotated[str, AfterValidator(_validate_manifest_name)] | None = None
    cases: Any = None  # read by `cases.py`

    @model_validator(mode="after")
    def _validate_case_source(self) -> EvalSuiteSpec:
        if self.cases and self.casesFromManifest:
            raise ValueError("has both cases and casesFromManifest; keep one")
        return self


class EvalSuite(StrictModel):
    apiVersion: Literal["governance.nanohype.dev/v1alpha1"]
    kind: Literal["EvalSuite"]
    metadata: Metadata
    spec: EvalSuiteSpec
    status: Any = None


class FleetAgent(LenientModel):
    name: NonEmptyString
    systemPrompt: str
    modelRoute: NonEmptyString


class FleetSpec(LenientModel):
    platformRef: Reference
    agents: Annotated[list[FleetAgent], Field(min_length=1)]


class AgentFleet(LenientModel):
    metadata: Metadata
    spec: FleetSpec


class RouteSpec(LenientModel):
    name: NonEmptyString
    modelId: str | None = None
    crossRegionProfile: str | None = None
    api: Api | None = None
    rateLimit: Annotated[int, Field(ge=0)] | None = None


class RouteStatus(LenientModel):
    name: NonEmptyString
    api: Api
    baseURL: Url


class GatewaySpec(LenientModel):
    platformRef: Reference
    routes: list[RouteSpec] = []


class GatewayStatus(LenientModel):
    routes: list[RouteStatus] | None = None


class ModelGateway(LenientModel):
    metadata: Metadata
    spec: GatewaySpec
    status: GatewayStatus | None = None
