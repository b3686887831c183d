"""Writes the project that `tidegate init` creates, as a copy of one of the examples."""

import secrets
from pathlib import Path

from tidegate.basics.errors import CannotStart, suggest
from tidegate.basics.private_files import write_private
from tidegate.project import environment, project_file
from tidegate.project.secrets import names_in_environment

PLAIN = "hello"
# The wheel has the examples inside this package, and a clone at its top.
_PACKED = Path(__file__).with_name("examples")
_EXAMPLES = _PACKED if _PACKED.is_dir() else Path(__file__).parents[2] / "examples"
# Trying an example in a clone leaves other files beside these.
_ENDINGS = (".toml", ".py", ".sh", ".md", ".json", ".csv", ".form")


def examples() -> list[str]:
    return sorted(path.parent.name for path in _EXAMPLES.glob(f"*/{project_file.NAME}"))


def write(folder: Path, example: str) -> list[Path]:
    if example not in (known := examples()):
        hint = suggest(example, known) or f"; there are {', '.join(known)}"
        raise CannotStart(f'there is no example "{example}"{hint}')
    sources = sorted(one for one in (_EXAMPLES / example).iterdir() if one.suffix in _ENDINGS)
    # A folder that holds another program has a README of its own.
    sources = [one for one in sources if one.suffix != ".md" or not (folder / one.name).exists()]
    files = [folder / one.name for one in sources]
    if existing := [str(path) for path in files if path.exists()]:
        raise CannotStart(f"{' and '.join(existing)}: already there, so nothing was written")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source, path in zip(sources, files, strict=True):
            path.write_bytes(source.read_bytes())
            if path.suffix == ".sh":
                path.chmod(0o755)
        return files + _write_secrets(folder)
    except OSError as error:
        raise CannotStart(f"cannot write to {folder}: {error.strerror}") from None


def _write_secrets(folder: Path) -> list[Path]:
    """Gives the example's secrets random values, so that it runs at once."""
    names = sorted(names_in_environment(project_file.load(folder).secrets))
    if not names or (file := folder / environment.FILE).exists():
        return []
    write_private(file, "".join(f"{name}={secrets.token_hex(24)}\n" for name in names))
    with (ignored := folder / ".gitignore").open("a") as lines:
        lines.write(f"\n{file.name}\n")
    return [file, ignored]
