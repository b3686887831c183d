"""Writes the small project that `tidegate init` creates."""

from pathlib import Path

from tidegate.basics.errors import CannotStart
from tidegate.project import project_file

_PROJECT = """\
# With no `path`, the address is a long random one. `tidegate up` prints it.
[webhooks.hello]

[flows.hello]
webhook = "hello"
steps = [{ python = "flows:hello" }]

[flows.hello.variables]
greeting = { default = "Hello" }
"""

_CODE = '''\
from tidegate import Context


def hello(ctx: Context) -> None:
    """After a change here, `tidegate apply` loads the new code."""
    ctx.log(f"{ctx.variables['greeting']}! Got {len(ctx.trigger.body)} bytes.")
'''


def write(folder: Path) -> list[Path]:
    files = {folder / project_file.NAME: _PROJECT, folder / "flows.py": _CODE}
    if existing := [str(path) for path in files if path.exists()]:
        raise CannotStart(f"{' and '.join(existing)}: already there, so nothing was written")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_text(content)
    except OSError as error:
        raise CannotStart(f"cannot write to {folder}: {error.strerror}") from None
    return list(files)
