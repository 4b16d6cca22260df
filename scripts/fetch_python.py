"""Install conda-forge's Python VERSION in DIRECTORY and print the interpreter's path."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install_python(version: str, directory: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"python {version}.*", "python-gil"],  # not the free-threaded build
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, directory, show_progress=False)


if __name__ == "__main__":
    version, directory = sys.argv[1], Path(sys.argv[2]).absolute()
    print(f"Fetching Python {version} from conda-forge into {directory}", file=sys.stderr)
    asyncio.run(install_python(version, directory))
    print(directory / "bin" / "python")
