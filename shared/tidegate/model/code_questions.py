"""What a gateway asks the runners about Python code during an apply, and what they answer."""

from msgspec import Struct

from tidegate.project.definitions import Variable

# A runner that is still at work on its answer says so this often.
PULSE_SECONDS = 1.0


class TryImports(Struct, tag=True):
    """Before the apply: can these functions be imported from the project's folder as it is now?"""

    functions: list[str]
    # Those of the new definitions, which are kept from the imports and masked in their errors.
    secrets: list[Variable]


class LoadCode(Struct, tag=True):
    """After the apply: which code do you run, once you have reached this revision?"""

    revision: int


class ImportFailure(Struct):
    function: str
    error: str
    timed_out: bool = False


class Answer(Struct):
    runner: str
    # That of the Python files. None while the runner is still at work.
    digest: str | None = None
    # The host and the folder in which it found them.
    where: str = ""
    failures: list[ImportFailure] = []


Question = TryImports | LoadCode
