"""Imports steps' functions in a throw-away process, to find errors before an apply.

It reads their names as one line of JSON. For each it writes a line with its error, or with null.
"""

import os
import sys
import traceback
from pathlib import Path

import msgspec

from tidegate.steps import project_imports, python_step
from tidegate.steps.errors import StepFailed
from tidegate_runner.protocol import clean

# A real worker has these modules loaded, which decides what some names mean to the project's code.
from tidegate_runner.worker import main as _worker  # noqa: F401

_MAX_ERROR = 100_000


def _error(function: str, project: Path) -> str | None:
    os.chdir(project)
    try:
        python_step.call(python_step.load, function, project_imports.name_of)
    except StepFailed as failure:
        return str(failure)
    except BaseException as failure:
        frames = traceback.extract_tb(failure.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(project)]
        own = [frame for frame in own if "site-packages" not in Path(frame.filename).parts]
        places = [f" ({Path(f.filename).relative_to(project)}, line {f.lineno})" for f in own[-1:]]
        return f"{type(failure).__name__}: {failure}{''.join(places)}"
    return None


def main() -> None:
    # The modules get no input, and what they print goes where standard error goes.
    runner, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    functions, project = msgspec.json.decode(runner.readline(), type=list[str]), Path.cwd()
    project_imports.install_from(int(sys.argv.pop()))
    for function in functions:
        error = _error(function, project)
        results.write(msgspec.json.encode(error and clean(error)[:_MAX_ERROR]) + b"\n")
        results.flush()
    # This process waits to be killed, because the runner finds what the modules started through it.
    runner.read()
    os._exit(0)


if __name__ == "__main__":
    main()
