"""The argument parser of every command, and edits to a parsed command line."""

import argparse
from collections.abc import Sequence
from typing import Any

_SEEN_DESTINATIONS = "_seen_destinations"


class _StoreOnceAction(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        seen_destinations = vars(namespace).setdefault(_SEEN_DESTINATIONS, set())
        if self.dest in seen_destinations:
            raise argparse.ArgumentError(self, "takes one value, but is given more than once")
        seen_destinations.add(self.dest)
        setattr(namespace, self.dest, values)


class NamedValuesAction(_StoreOnceAction):
    """Takes one value, or several of the form NAME=VALUE, which it joins with commas."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if "=" in values and "=" in (earlier := getattr(namespace, self.dest) or ""):
            setattr(namespace, self.dest, f"{earlier},{values}")
        else:
            super().__call__(parser, namespace, values, option_string)


class CommandParser(argparse.ArgumentParser):
    """Exits with code 2 if a single-value flag is repeated, where argparse keeps the last value.

    Its subparsers and argument groups do the same.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for action_name in None, "store":
            self.register("action", action_name, _StoreOnceAction)


def set_flag(argv: Sequence[str], flag: str, value: str | None) -> list[str]:
    """Return a command line in which `flag` occurs exactly once.

    Args:
        argv: A command line that a CommandParser accepted. `flag` may be abbreviated in it.
        flag: A long flag that takes at most one value, and that no other flag is a prefix of.
        value: The flag's new value, or None for the flag alone.
    """
    replacement = [flag] if value is None else [flag, value]
    options_end = argv.index("--") if "--" in argv else len(argv)
    for index, argument in enumerate(argv[:options_end]):
        name, equals, _ = argument.partition("=")
        if name.startswith("--") and flag.startswith(name):
            is_value_next = index + 1 < options_end and not argv[index + 1].startswith("-")
            end = index + 2 if is_value_next and not equals else index + 1
            return [*argv[:index], *replacement, *argv[end:]]
    return [*argv[:options_end], *replacement, *argv[options_end:]]
