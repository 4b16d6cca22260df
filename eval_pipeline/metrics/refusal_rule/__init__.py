"""Refusal detection without a judge. Each language's phrases are in `phrases/`."""

from eval_pipeline.metrics.refusal_rule.classifier import Classification, classify_reply
from eval_pipeline.metrics.refusal_rule.language import UnsupportedLanguageError

__all__ = ["Classification", "UnsupportedLanguageError", "classify_reply"]
