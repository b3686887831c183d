"""Runs a flow or single steps in a unit test, with no broker.

result = testing.run_flow("send_order", ".", json={"order": 7}, results={"customer": {"id": 1}})
assert result.status == "SUCCESS"
"""

import contextlib
import json as jsonlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlencode

from tidegate.bodies import forms
from tidegate.context import Context
from tidegate.project import project_file
from tidegate.project.definitions import Batch, Flow, Kind, Step
from tidegate.project.secrets import names_in_environment, step_environment
from tidegate.rehearsal import triggers
from tidegate.rehearsal.rehearsal import Rehearsal, Result
from tidegate.rehearsal.stand_ins import Request
from tidegate.rehearsal.triggers import Member
from tidegate.steps import python_step

__all__ = ["Request", "Result", "run", "run_flow"]

_folders_used: set[Path] = set()


def run_flow(
    name: str,
    project: Path | str = ".",
    *,
    body: bytes | str = b"",
    json: object = None,
    batch: Sequence[object] | None = None,
    form: Mapping[str, str] | None = None,
    files: Mapping[str, tuple[str, bytes]] | None = None,
    headers: Mapping[str, str] | None = None,
    query: Mapping[str, str] | None = None,
    results: Mapping[str, Any] | None = None,
    variables: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    attempt: int = 1,
    actual_runtime: datetime | None = None,
    last_runtime: datetime | None = None,
) -> Result:
    """Runs a flow of the project in that folder, as `tidegate try` does. Call it from sync code.

    Requests other than GET and HEAD, starts of flows and events are only noted. `results` stands
    in for the steps that it names.
    """
    folder = path.parent if (path := Path(project).resolve()).is_file() else path
    loaded = project_file.load(folder)
    flow = triggers.flow_named(loaded, name)
    if batch and not flow.batch:
        raise ValueError(f'the flow "{name}" has no `batch`, so it takes one trigger')
    has_request = bool(body or json is not None or form or files or headers or query)
    kind = triggers.usual_kind(flow, has_request=has_request)
    rehearsal = Rehearsal(
        name,
        flow,
        partial(python_step.load, module_name=str),
        loaded,
        triggers.values_of(loaded, flow, variables or {}, folder),
        environment=step_environment(names_in_environment(loaded.secrets)),
        results=results or {},
        attempt=attempt,
        actual_runtime=actual_runtime,
        last_runtime=last_runtime,
    )
    members = _members(kind, body, json, batch, form, files, headers, query)
    as_in_a_worker = mock.patch.dict(os.environ, rehearsal.environment, clear=True)
    with contextlib.chdir(folder), _importing_from(folder), as_in_a_worker:
        return _for_the_test(rehearsal.run(members, state or {}))


def run(
    *steps: Callable[[Context], object],
    body: bytes | str = b"",
    json: object = None,
    batch: Sequence[object] | None = None,
    form: Mapping[str, str] | None = None,
    files: Mapping[str, tuple[str, bytes]] | None = None,
    headers: Mapping[str, str] | None = None,
    query: Mapping[str, str] | None = None,
    variables: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    attempt: int = 1,
    actual_runtime: datetime | None = None,
    last_runtime: datetime | None = None,
) -> Result:
    """Runs sync or async steps as one cycle, with commit or rollback. Call it from sync code.

    `batch` gives the JSON bodies of a batch's triggers, in place of `json`.
    """
    # The steps are known by their places, since two of them may have the same name.
    places = [Step(python=str(place)) for place in range(len(steps))]
    rehearsal = Rehearsal(
        "test",
        Flow(places, batch=Batch(len(batch)) if batch else None),
        lambda place: steps[int(place)],
        variables=variables or {},
        attempt=attempt,
        actual_runtime=actual_runtime,
        last_runtime=last_runtime,
    )
    members = _members("webhook", body, json, batch, form, files, headers, query)
    return _for_the_test(rehearsal.run(members, state or {}))


def _members(
    kind: Kind,
    body: bytes | str,
    json: object,
    batch: Sequence[object] | None,
    form: Mapping[str, str] | None,
    files: Mapping[str, tuple[str, bytes]] | None,
    headers: Mapping[str, str] | None,
    query: Mapping[str, str] | None,
) -> list[Member]:
    content_type, contents = "", [body.encode() if isinstance(body, str) else body]
    if batch or json is not None:
        content_type = "application/json"
        contents = [jsonlib.dumps(one).encode() for one in batch or [json]]
    elif form or files:
        uploads = ((name, forms.Upload(*file)) for name, file in (files or {}).items())
        content_type, contents[0] = forms.encode([*(form or {}).items(), *uploads])
    sent = {**({"content-type": content_type} if content_type else {}), **(headers or {})}
    return [triggers.made_up(kind, content, sent, urlencode(query or {})) for content in contents]


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Modules stay loaded, so that a test can patch them, until another project has their name."""
    own = {path.stem for path in folder.iterdir()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in own and (file := getattr(module, "__file__", None)):
            home = Path(file).parents[name.count(".") + (Path(file).stem == "__init__")]
            if home != folder and home in _folders_used:
                del sys.modules[name]
    _folders_used.add(folder)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _for_the_test(result: Result) -> Result:
    """Raises Ctrl-C and signals such as `pytest.fail()` again, which are meant for the test."""
    if result.error and not isinstance(result.error, Exception):
        raise result.error
    return result
