"""Loading one day of a project entry that has `traces:`."""

import dataclasses
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from typing import Self

import dagster as dg

from eval_pipeline.defs.source import LoadedSuite, SuiteSource
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites, load_trace_settings
from eval_pipeline.formats.project import ProjectEntry
from eval_pipeline.formats.traces.days import parse_day
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import Frozen, InputError

DAY_LABEL = "day"


class TraceSpec(Frozen, frozen=True):
    """What the daily assets of an entry need. Building it reads no trace."""

    suite: SuiteSpec
    start_date: date

    @classmethod
    def from_inputs(cls, inputs: Inputs) -> Self:
        """Raises InputError if the entry is invalid."""
        suite = load_trace_settings(inputs)
        if inputs.day:
            raise InputError(f"{suite.name}: remove `day`; each partition evaluates its own day")
        if inputs.shards:
            raise InputError(f"{suite.name}: `shards` does not apply to `traces`; use `sample`")
        # The default changes once a year. A moving start would drop partitions during backfills.
        start_date = inputs.start_date or date(datetime.now(UTC).year - 1, 1, 1)
        return cls(SuiteSpec(suite.name, (), schedule=suite.schedule), parse_day(start_date))


class TraceSource(SuiteSource):
    def __init__(self, entries: Callable[[], Sequence[ProjectEntry]]) -> None:
        self._entries = entries

    def load_suite(
        self, spec: SuiteSpec, context: dg.AssetExecutionContext, *, calls_agents: bool
    ) -> LoadedSuite:
        """Read the partition's traces if `calls_agents`, and else only the entry's settings.

        Raises:
            NoConversationsError: The day has no conversation.
        """
        inputs = dataclasses.replace(self.find_inputs(spec), day=context.partition_key)
        suite = load_suites(inputs)[0] if calls_agents else load_trace_settings(inputs)
        return LoadedSuite(suite, labels={DAY_LABEL: context.partition_key})

    def find_inputs(self, spec: SuiteSpec) -> Inputs:
        """Return the entry of `spec` as it is now. Raises InputError if it is gone or invalid."""
        errors = ErrorCollector()
        for entry in self._entries():
            with errors:
                inputs = entry.build_inputs()
                if inputs.traces and spec.matches_suite(load_trace_settings(inputs)):
                    return inputs
        raise InputError(errors or f"the files no longer contain {spec.title}; reload definitions")
