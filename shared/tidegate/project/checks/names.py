"""The small checks that all others use: of names, references, templates and parsed values."""

import re
from collections.abc import Callable, Iterable, Iterator

from tidegate.basics.errors import Fault, suggest
from tidegate.project import templates
from tidegate.project.definitions import Project

# Names of flows stand in NATS subjects, where a dot, star or space would mean something.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")

Faults = Iterator[Fault]


def check_call(path: str, call: Callable[[], object]) -> Faults:
    """Reports the ValueError that a call raises, if any, as a fault at this path."""
    try:
        call()
    except ValueError as error:
        yield Fault(path, str(error))


def check_name(path: str, name: str) -> Faults:
    if not _NAME.fullmatch(name):
        yield Fault(path, "a name is up to 64 of the characters A-Z, a-z, 0-9, _ and -")


def check_unique(values: Iterable[tuple[str, str | None]]) -> Faults:
    first: dict[str, str] = {}
    for path, value in values:
        if value is not None and first.setdefault(value, path) != path:
            yield Fault(path, f'"{value}" is already taken by {first[value]}')


def check_known(path: str, kind: str, name: str, known: Iterable[str]) -> Faults:
    if name not in known:
        yield Fault(path, f'there is no {kind} "{name}"{suggest(name, known)}')


def check_template(path: str, template: object, known: set[str]) -> Faults:
    try:
        unknown = templates.names(template) - known
    except ValueError as error:
        yield Fault(path, str(error))
        return
    for name in sorted(unknown):
        hint = suggest(name, known) or _advice(name)
        yield Fault(path, f'there is no variable "{name}"{hint}')


def _advice(name: str) -> str:
    if name != name.strip():
        return "; leave out the spaces"
    if name.startswith(("!", "not ")):
        return "; use `unless` for the opposite of `if`"
    if "." in name:
        return '; a path starts with "trigger." or "steps.NAME"'
    return '; write "$${" for the characters themselves'


def check_source(path: str, webhook: str | None, topic: str | None, project: Project) -> Faults:
    if (webhook is None) == (topic is None):
        yield Fault(path, "takes either a webhook or a topic")
    elif webhook in project.topics:
        yield Fault(f"{path}.webhook", f'"{webhook}" is a topic; write topic = "{webhook}"')
    elif topic in project.webhooks:
        yield Fault(f"{path}.topic", f'"{topic}" is a webhook; write webhook = "{topic}"')
    elif webhook is not None:
        yield from check_known(f"{path}.webhook", "webhook", webhook, project.webhooks)
    else:
        yield from check_known(f"{path}.topic", "topic", topic or "", project.topics)
