"""The `try` command, which runs the folder's code for one trigger in the foreground."""

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidegate.basics.errors import CannotStart
from tidegate.project import project_file, python_files, variables
from tidegate.project.definitions import DELIVERIES, Flow, Project
from tidegate.project.secrets import names_in_environment, step_environment
from tidegate.project.selectors import Request
from tidegate.replies import ApiError, LogLine
from tidegate_cli import show
from tidegate_cli.commands import connect, following, options, requests
from tidegate_cli.up import discovery

if TYPE_CHECKING:
    from tidegate.client import Client
    from tidegate.model.events import Level
    from tidegate.rehearsal.rehearsal import Result
    from tidegate.rehearsal.triggers import Member

commands = typer.Typer()


def _folder(given: str) -> Path:
    if (path := Path(given)).is_file() and path.name != project_file.NAME:
        raise typer.BadParameter(f"{given} is not a project's folder; did you mean --body {given}?")
    return path


@commands.command("try")
def try_flow(
    name: options.FlowName,
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", envvar="TIDEGATE_PROJECT", help="The project's folder.", parser=_folder
        ),
    ] = None,
    bodies: Annotated[
        list[Path] | None,
        typer.Option("--body", metavar="FILE", help="The trigger's body. Repeat it for a batch."),
    ] = None,
    trigger_id: Annotated[
        str | None,
        typer.Option("--trigger", metavar="ID", help="Take a stored trigger, and its key's state."),
    ] = None,
    headers: requests.Headers = None,
    query: requests.Query = None,
    overrides: options.Overrides = None,
    results: Annotated[
        list[str] | None,
        typer.Option("--result", metavar="STEP=JSON", help="Stand in for a step or its reply."),
    ] = None,
    state: Annotated[
        str | None, typer.Option(metavar="JSON", help="Start from this state.")
    ] = None,
    send: Annotated[
        bool, typer.Option("--send", help="Really send requests, start flows and emit.")
    ] = False,
    env_file: options.EnvFile = None,
    json: options.Json = False,
) -> None:
    """Run a flow once in the foreground, where breakpoint() works.

    Tidegate stores nothing of it, but Python steps and commands run with all their effects.
    """
    from tidegate.rehearsal import triggers
    from tidegate.rehearsal.rehearsal import Rehearsal
    from tidegate_cli.commands.try_effects import Effects

    folder = options.project_folder(folder or discovery.project_around() or Path())
    project = project_file.load(folder)
    flow = triggers.flow_named(project, name)
    stand_ins = {step: _json("--result", text) for step, text in options.pairs("--result", results)}
    if not isinstance(known_state := _json("--state", state or "{}"), dict):
        raise typer.BadParameter("must be a JSON object", param_hint="--state")
    if not trigger_id:
        members = _made_up(flow, bodies or [], headers, query)
    elif bodies or headers or query:
        raise typer.BadParameter("has its own body, headers and query", param_hint="--trigger")
    else:
        members = [_stored(client := connect.client(folder), trigger_id)]
        known_state = known_state if state else _stored_state(client, name, project, members[0])
    given = dict(options.pairs("--set", overrides))
    values = triggers.values_of(project, flow, given, folder, env_file)
    effects = Effects(project, folder, values.masked, sends=send)
    rehearsal = Rehearsal(
        name,
        flow,
        _load,
        project,
        values,
        environment=step_environment(names_in_environment(project.secrets)),
        results=stand_ins,
        fraction=Decimal,
        sends=send,
        start_child=effects.start_child,
        on_event=effects.emit,
        on_line=_print_line,
        on_request=effects.request,
    )
    _become_a_worker(folder, dict(rehearsal.environment), rehearsal.write)
    with _output_to_stderr() if json else contextlib.nullcontext():
        outcome = rehearsal.run(members, known_state)
    if json:
        show.as_json(_summary(outcome, values.masked))
    else:
        _report(outcome, values.masked, effects.shown)
    raise following.exit_with(outcome.status)


def _json(flag: str, text: str) -> Any:
    try:
        return variables.parse("json", text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _made_up(
    flow: Flow, files: list[Path], headers: list[str] | None, query: list[str] | None
) -> list["Member"]:
    from tidegate.rehearsal import triggers

    if len(files) > 1 and not flow.batch:
        raise typer.BadParameter("only a flow with `batch` takes several", param_hint="--body")
    kind = triggers.usual_kind(flow, has_request=bool(files or headers or query))
    members, empty = [], b"{}" if flow.source else b""
    for file in files or list[Path | None]([None]):
        given = requests.headers(headers, file)
        body = requests.body(file, given["content-type"]) if file else empty
        members.append(triggers.made_up(kind, body, given, requests.query(query)))
    return members


def _stored(client: "Client", trigger_id: str) -> "Member":
    from tidegate.model.events import TriggerReceived

    one = client.request(trigger_id.strip())
    sent: dict[str, Any] = {"method": one.method, "headers": one.headers, "query": one.query}
    event = TriggerReceived(one.id, one.kind, one.received_at, 0, due_at=one.due_at, **sent)
    return event, client.payload(one.id)


def _stored_state(client: "Client", name: str, project: Project, member: "Member") -> Any:
    (event, body), key = member, None
    if event.kind in DELIVERIES and (
        source := project.sources.get(project.flows[name].source or "")
    ):
        with contextlib.suppress(ValueError):
            key = Request(event.headers, event.query, io.BytesIO(body)).key(source.key_selectors)
    try:
        return client.state(name, key)
    except ApiError as error:
        show.complain(f"Warning: it starts from an empty state, since {error}")
        return {}


def _become_a_worker(
    folder: Path, environment: dict[str, str], write: Callable[["Level", str], None]
) -> None:
    """Gives the steps the folder, environment, imports and logging that a worker has."""
    from tidegate.steps import own_modules, project_imports, root_logger

    try:
        code = project_imports.PackedCode(python_files.read(folder), own_modules.names())
    except OSError as error:
        raise CannotStart(f"cannot read {folder}: {error.strerror}") from None
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    project_imports.install(code)
    root_logger.install(write)


def _load(target: str) -> Any:
    from tidegate.steps import project_imports, python_step

    return python_step.load(target, project_imports.name_of)


def _print_line(level: "Level", text: str) -> None:
    show.log([LogLine(datetime.now(UTC), level, text)])


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Moves the descriptor, so that the processes that steps start write there too."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)


def _summary(outcome: "Result", mask: Callable[[str], str]) -> dict[str, Any]:
    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            return {mask(name): masked(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(masked, value))
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        return mask(text) if isinstance(text, str) else value

    told = {
        "result": outcome.result,
        "requests": [{**one._asdict(), "headers": dict(one.headers)} for one in outcome.requests],
        "started": [one.flow for one in outcome.started],
        "emitted": [{"topic": topic, "body": body} for topic, body in outcome.emitted],
        "state": outcome.state,
    }
    return {"status": outcome.status, **{k: masked(v) for k, v in told.items()}, "log": outcome.log}


def _report(outcome: "Result", mask: Callable[[str], str], shown: Callable[[bytes], str]) -> None:
    if response := outcome.response:
        show.say(f"The sender would get {response.status}: {shown(response.body)}")
    for label, value in (("State", outcome.state or None), ("Result", outcome.result)):
        if value is not None:
            show.say(f"{label}: {mask(show.json_text(value))}")
    show.say(f"It ended {outcome.status}.")
