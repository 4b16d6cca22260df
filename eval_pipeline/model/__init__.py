"""The frozen types that every format is translated into, and the rules over them. No I/O."""

from eval_pipeline.model.base import Frozen, Json
from eval_pipeline.model.case import Case, Check, Expected, Simulation, Turn
from eval_pipeline.model.endpoint import Cost, Credential, Endpoint, Price, Usage
from eval_pipeline.model.errors import EvalPipelineError, InputError, StoreError
from eval_pipeline.model.evaluation import Evaluation
from eval_pipeline.model.events import ToolCall
from eval_pipeline.model.result import Judgement, Result, Score, Status
from eval_pipeline.model.suite import Agent, Controls, Judge, Panel, Suite
from eval_pipeline.model.transcript import Failure, Reply, Transcript, Trial
from eval_pipeline.model.verdict import AgentScore, Counts, Verdict

__all__ = [
    "Agent", "AgentScore", "Case", "Check", "Controls", "Cost", "Counts", "Credential", "Endpoint",
    "EvalPipelineError", "Evaluation", "Expected", "Failure", "Frozen", "InputError", "Json",
    "Judge", "Judgement", "Panel", "Price", "Reply", "Result", "Score", "Simulation", "Status",
    "StoreError", "Suite", "ToolCall", "Transcript", "Trial", "Turn", "Usage", "Verdict",
]  # fmt: skip
