"""Converts conversations into cases and collects their validation errors."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from eval_pipeline.formats.documents import Document, KeyPath
from eval_pipeline.formats.lightspeed.dataset import Conversation, Dataset, TurnSpec
from eval_pipeline.formats.lightspeed.metric_options import list_option_warnings
from eval_pipeline.formats.lightspeed.metric_resolver import (
    CONVERSATION_LEVEL,
    TURN_LEVEL,
    KeyedDocument,
    MetricResolver,
    ResolvedMetric,
)
from eval_pipeline.formats.lightspeed.system import Core
from eval_pipeline.formats.lightspeed.turns import build_turn
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Case, Check, Turn
from eval_pipeline.transport.secrets import redact_secrets

MAX_WARNINGS = 200
_BLANK_TURN = Turn("", "")


class CaseReader:
    """Builds cases from a dataset.

    `fatal_errors` always stop the run. `data_errors` stop it if `core.fail_on_invalid_data` is set,
    and otherwise become ERROR results.
    """

    _document: Document  # of the current batch

    def __init__(self, source: str, resolver: MetricResolver, core: Core, *, live: bool) -> None:
        self._resolver, self._core, self._live = resolver, core, live
        # Turns with the same metrics and overrides share their Check objects.
        self._resolve_cached = functools.cache(resolver.resolve_metrics)
        self._directory = os.path.dirname(os.path.abspath(source))
        self._case_ids = _IdRegistry()
        self._missing_field_counts: Counter[str] = Counter()
        self._warnings: list[str] = []
        self.fatal_errors = ErrorCollector()
        self.data_errors: list[str] = []

    def read_cases(self, dataset: Dataset, selected: Iterable[int]) -> dict[int, Case]:
        """Return the cases at the `selected` indexes of `dataset`, the file's next batch."""
        self._document, cases = dataset.document, {}
        self._resolve_cached.cache_clear()
        self._resolver.clear_cache()
        for index in selected:
            with self.fatal_errors:
                case = self._build_case(dataset.conversations[index], index)
                if unique_id := self._case_ids.register_id(case.id):
                    message = self._record_duplicate_id(case.id, [index, "conversation_group_id"])
                    turns = tuple(
                        replace(t, checks=_invalidate_checks(t.checks, message)) for t in case.turns
                    )
                    case = replace(
                        case,
                        id=unique_id,
                        turns=turns,
                        checks=_invalidate_checks(case.checks, message),
                    )
                cases[index] = case
        return cases

    def iter_warnings(self) -> Iterator[str]:
        """Yield the data errors and warnings that `read_cases` collected."""
        messages = list(dict.fromkeys(self.data_errors + self._warnings))
        yield from messages[:MAX_WARNINGS]
        if len(messages) > MAX_WARNINGS:
            yield f"and {len(messages) - MAX_WARNINGS} more data errors and warnings"
        for message, count in self._missing_field_counts.items():
            yield f"the default metric {message}, so it will be ERROR on {count} of the turns"

    def _build_case(self, spec: Conversation, index: int) -> Case:
        conversation_overrides = self._get_overrides(
            spec, "conversation_metrics_metadata", (index,)
        )
        turns, ids = [], _IdRegistry()
        for turn_index, turn_spec in enumerate(spec.turns):
            with self.fatal_errors:
                turn = self._build_turn(
                    turn_spec, conversation_overrides, (index, "turns", turn_index)
                )
                if unique_id := ids.register_id(turn.id):
                    message = self._record_duplicate_id(
                        turn.id, [index, "turns", turn_index, "turn_id"]
                    )
                    turn = replace(
                        turn, id=unique_id, checks=_invalidate_checks(turn.checks, message)
                    )
                turns.append(turn)
        resolved_metrics = self._resolve_metrics(
            CONVERSATION_LEVEL, spec.conversation_metrics, conversation_overrides
        )
        checks = self._validate_checks(resolved_metrics, None, (index, "conversation_metrics"))
        if checks and not self._live and not all(turn.response for turn in spec.turns):
            message = "a conversation metric needs a response in every turn"
            self._warnings.append(self._document.format_error([index], message))
            checks = _invalidate_checks(checks, message)
        will_run = self._live and bool(checks or any(turn.checks for turn in turns))
        skip_on_failure = (
            self._core.skip_on_failure if spec.skip_on_failure is None else spec.skip_on_failure
        )
        return Case(
            spec.conversation_group_id,
            tuple(turns),
            checks,
            spec.tags,
            spec.description,
            redact_secrets(spec.metadata.model_dump(exclude_none=True)) if spec.metadata else {},
            tuple(spec.agent) if self._live and spec.agent else None,
            self._resolve_script(spec.setup_script, will_run, (index, "setup_script")),
            self._resolve_script(spec.cleanup_script, will_run, (index, "cleanup_script")),
            skip_on_failure,
            required=bool(spec.required),
        )

    def _build_turn(
        self, spec: TurnSpec, conversation_overrides: list[Document], key_path: KeyPath
    ) -> Turn:
        overrides = conversation_overrides + self._get_overrides(
            spec, "turn_metrics_metadata", key_path
        )
        resolved_metrics = self._resolve_metrics(TURN_LEVEL, spec.turn_metrics, overrides)
        checks = tuple([resolved.check for resolved in resolved_metrics])
        if spec.turn_metrics_metadata and spec.turn_metrics != []:
            self.fatal_errors += self._resolver.find_unlisted_assertions(
                spec.turn_metrics, overrides[-1]
            )
        script = None
        if spec.verify_script and any(map(_needs_verify_script, checks)):
            script = self._resolve_script(
                spec.verify_script, self._live, (*key_path, "verify_script")
            )
        turn = build_turn(spec, checks, script, self._document, key_path)
        # An amended file must load even if the agent failed on some turns. They score as ERROR.
        is_amended = {"response", "api_input_tokens"} <= spec.model_fields_set
        validated = self._validate_checks(
            resolved_metrics, turn, (*key_path, "turn_metrics"), is_amended
        )
        return turn if validated == checks else replace(turn, checks=validated)

    def _resolve_metrics(
        self, level: str, listed_ids: list[str] | None, overrides: list[Document]
    ) -> list[ResolvedMetric]:
        keyed = [KeyedDocument(id(override.data), override) for override in overrides]
        return self._resolve_cached(
            level, None if listed_ids is None else tuple(listed_ids), *keyed
        )

    def _get_overrides(
        self, spec: Conversation | TurnSpec, key: str, key_path: KeyPath
    ) -> list[Document]:
        if not getattr(spec, key):
            return []
        overrides = self._document.get_subdocument(*key_path, key)
        self._warnings += list_option_warnings(overrides)
        return [overrides]

    def _validate_checks(
        self,
        resolved_metrics: list[ResolvedMetric],
        turn: Turn | None,
        key_path: KeyPath,
        is_amended: bool = False,
    ) -> tuple[Check, ...]:
        checks = []
        for resolved in resolved_metrics:
            check = resolved.check
            messages = list(validate_check(check, turn, live=self._live or is_amended))
            if (messages or resolved.undeclared_error) and (
                messages := self._record_errors(resolved, messages, turn, key_path)
            ):
                check = replace(check, problem="; ".join(messages))
            checks.append(check)
        return tuple(checks)

    def _record_errors(
        self, resolved: ResolvedMetric, messages: list[str], turn: Turn | None, key_path: KeyPath
    ) -> list[str]:
        """Record each error at its source location. Return those that invalidate the check."""
        check, live = resolved.check, self._live
        if resolved.list_index is None:
            key_path = key_path[:-1]
            if not any(validate_check(check, turn, live=live, needs=False)):
                self._missing_field_counts.update(messages)
                return []
        else:
            key_path = *key_path, resolved.list_index
        if resolved.undeclared_error and find_metric(check.metric):
            self.data_errors.append(
                self._document.format_error(key_path, resolved.undeclared_error)
            )
            return [resolved.undeclared_error]
        option_errors = set(validate_check(check, turn and _BLANK_TURN, live=live, needs=False))
        for message in messages:
            if resolved.options_document and message in option_errors:
                self.data_errors.append(resolved.options_document.format_error((), message))
            else:
                self.data_errors.append(self._document.format_error(key_path, message))
        return messages

    def _record_duplicate_id(self, id: str, key_path: KeyPath) -> str:
        message = f"{id!r} is already the id of an earlier one"
        self.data_errors.append(self._document.format_error(key_path, message))
        return f"{key_path[-1]} {message}"

    def _resolve_script(
        self, script_path: str | None, will_run: bool, key_path: KeyPath
    ) -> str | None:
        if not script_path:
            return None
        path = os.path.normpath(os.path.join(self._directory, os.path.expanduser(script_path)))
        if will_run and not os.path.isfile(path):
            self.fatal_errors.append(
                self._document.format_error(key_path, f"there is no file {path}")
            )
        elif will_run and not os.access(path, os.X_OK):
            message = f"{path} is not executable; allow it with chmod +x"
            self.fatal_errors.append(self._document.format_error(key_path, message))
        return path


class _IdRegistry:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def register_id(self, id: str) -> str | None:
        """Record `id`. Return a unique replacement if it is a duplicate, and otherwise None."""
        if id not in self._counts:
            self._counts[id] = 1
            return None
        self._counts[id] += 1
        unique_id = f"{id} (repeat {self._counts[id]})"
        return self.register_id(unique_id) or unique_id


def _invalidate_checks(checks: Sequence[Check], message: str) -> tuple[Check, ...]:
    return tuple(replace(check, problem=message) for check in checks)


def _needs_verify_script(check: Check) -> bool:
    """Return whether `check` needs the verify script, which does not run if no check does."""
    metric = find_metric(check.metric)
    return bool(metric and not callable(metric.needs) and "verify_script" in metric.needs)
