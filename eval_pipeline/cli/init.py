"""`eval-pipeline init`."""

import argparse
import shlex
from importlib import resources
from pathlib import Path

from eval_pipeline.cli.main import PASSED
from eval_pipeline.model import InputError

# Packaged name to target path. The package itself contains no dotfiles.
STARTER_FILES = {
    "cases.csv": "cases.csv",
    "agent.py": "agent.py",
    "project.yaml": "eval-pipeline.yaml",
    "workflow.yaml": ".github/workflows/eval.yaml",
}
GITIGNORE = ".gitignore"
NEXT_STEPS = """
Next:
  {cd}eval-pipeline run cases.csv --agent agent.py:answer --name my-agent
  eval-pipeline dev        # the same suite in Dagster, on its schedule"""


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        default=".",
        metavar="DIR",
        help="where to write (default: the current directory)",
    )


def execute_command(arguments: argparse.Namespace) -> int:
    directory, starter = Path(arguments.directory), resources.files("eval_pipeline.cli") / "starter"
    contents = {
        directory / target: (starter / name).read_bytes() for name, target in STARTER_FILES.items()
    }
    # The files refer to each other, so writing only some would not make a working project.
    if existing := [path for path in contents if path.exists() or path.is_symlink()]:
        raise InputError(
            f"{path} exists, so nothing was written; name a new directory" for path in existing
        )
    if not (directory / GITIGNORE).exists():
        contents[directory / GITIGNORE] = b".eval-pipeline/\n__pycache__/\n"
    try:
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            with path.open("xb") as file:
                file.write(content)
            print(f"wrote {path}")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    print(
        NEXT_STEPS.format(cd="" if directory == Path() else f"cd {shlex.quote(str(directory))}\n  ")
    )
    return PASSED
