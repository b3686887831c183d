"""Defines what a gateway asks the runners about Python code during an apply, and their answers."""

from msgspec import Struct

from tidegate.project.definitions import Variable

# A runner that is still at work on its answer says so this often.
PULSE_SECONDS = 1.0


class TryImports(Struct, tag=True):
    """Asks, before an apply, whether these functions import from the project's folder now."""

    functions: list[str]
    # The new definitions' secrets are hidden from the imported code and masked in its errors.
    secrets: list[Variable]


class LoadCode(Struct, tag=True):
    """Asks, after an apply, which code a runner runs once it has reached this revision."""

    revision: int


class ImportFailure(Struct):
    function: str
    error: str
    timed_out: bool = False


class Answer(Struct):
    runner: str
    # This is the digest of the Python files, or None while the runner is still at work.
    digest: str | None = None
    # This names the host and the folder in which the runner found the files.
    where: str = ""
    failures: list[ImportFailure] = []


Question = TryImports | LoadCode
