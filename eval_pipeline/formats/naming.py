"""Derives a suite name, the key of its history, for formats that do not define one."""

import re
from collections.abc import Sequence
from pathlib import Path

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.model.suite import compute_digest

MAX_NAME_LENGTH = 63


def derive_suite_name(data_file: str, agents: Sequence[str], inputs: Inputs) -> str:
    """Return a name such as `evals-billing-prod-tags-smoke`.

    The name includes the directories of `data_file`, because many files are named `eval_data.yaml`.
    """
    path, working_directory = Path(data_file).resolve(), Path.cwd().resolve()
    directories = (
        path.parent.relative_to(working_directory).parts
        if path.is_relative_to(working_directory)
        else path.parts[-2:-1]
    )
    parts = [*directories, path.stem, *agents]
    for flag, values in (
        ("tags", inputs.tags),
        ("ids", inputs.conv_ids),
        ("metrics", inputs.metrics),
    ):
        parts += [flag, *sorted(set(values))] if values else []
    raw_name = "-".join(parts).replace(":", "_")
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", raw_name).lstrip("._-")
    if name == raw_name and len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[: MAX_NAME_LENGTH - 9]}-{compute_digest(parts)[:8]}".lstrip("-")
