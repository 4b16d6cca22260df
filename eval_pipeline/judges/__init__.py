"""Judge and embedding clients."""

from eval_pipeline.judges.prompts import fence_text
from eval_pipeline.judges.session import Judges, JudgeSession
from eval_pipeline.judges.validation import is_priced, prepare_judges, validate_judges

__all__ = ["JudgeSession", "Judges", "fence_text", "is_priced", "prepare_judges", "validate_judges"]
