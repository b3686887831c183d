"""Commands that follow events and diagnose problems: `tail` and `doctor`."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from tidegate.basics.errors import Invalid
from tidegate.project import project_file
from tidegate.project.definitions import Project
from tidegate.replies import ApiError, Finding, Page
from tidegate_cli import show, step_code
from tidegate_cli.commands import connect, options
from tidegate_cli.up import discovery

if TYPE_CHECKING:
    from tidegate.client import Client

commands = typer.Typer()

_FIELDS_SHOWN = ("flow", "webhook", "topic", "status", "triggerId", "runId", "reason")


@commands.command()
def tail(
    name: Annotated[str | None, typer.Argument(metavar="[FLOW]")] = None,
    flow: options.FlowFilter = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="Only events of this type.")
    ] = None,
    topics: Annotated[
        list[str] | None,
        typer.Option("--topic", help="The events of this topic, with their bodies."),
    ] = None,
    after: Annotated[
        str | None, typer.Option(metavar="ID", help="Resume here; 0 is the start.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Follow events as they are stored. With --json, one CloudEvent a line."""
    events = connect.client().events(
        flow=name or flow, types=types or (), topics=topics or (), after=after
    )
    try:
        for position, event in events:
            if json:
                print(msgspec.json.encode(event).decode(), flush=True)
            else:
                for line in _lines(event):
                    show.say(line)
            after = position
    except KeyboardInterrupt:
        if after:
            show.complain(f"Resume with --after {after}")


def _lines(event: dict[str, Any]) -> Iterator[str]:
    data, time = event["data"], f"{datetime.fromisoformat(event['time']).astimezone():%H:%M:%S}"
    if event["source"] == "/tidegate/topics":
        yield f"{time} {event['type']} {event['id']} {msgspec.json.encode(data).decode()}"
    elif event["type"] == "OutputLogged":
        yield from (f"{time}   {data['flow']} | {line['message']}" for line in data["lines"])
    else:
        if data.get("kind") == "topic" and "webhook" in data:
            data["topic"] = data.pop("webhook")
        facts = " ".join(f"{key}={data[key]}" for key in _FIELDS_SHOWN if key in data)
        yield f"{time} {event['type']} {facts}".rstrip()


@commands.command()
def doctor(json: options.Json = False) -> None:
    """Name what is wrong and what to do. It exits with 1 if there is a problem."""
    folder = discovery.project_around()
    project, found = _check_file(folder) if folder else (None, [])
    try:
        client = connect.client()
        found += client.doctor()
        if project:
            found += _unapplied(client, project)
    except (discovery.NotFound, ApiError) as error:
        wrong_token = isinstance(error, ApiError) and error.status in (401, 403)
        advice = "set TIDEGATE_ADMIN_TOKEN to the gateway's" if wrong_token else "run `tidegate up`"
        found.append(Finding("problem", str(error), advice))
    if json:
        show.as_json(Page(found, None))
    for finding in () if json else found:
        show.say(f"{finding.level:<8} {finding.what}")
        if finding.advice:
            show.say(f"{'':<8} -> {finding.advice}")
    raise typer.Exit(any(finding.level == "problem" for finding in found))


def _check_file(folder: Path) -> tuple[Project | None, list[Finding]]:
    try:
        project = project_file.load(folder)
    except Invalid as error:
        advice = f"mend {project_file.NAME}"
        return None, [Finding("problem", str(fault), advice) for fault in error.faults]
    faults = step_code.check(project, folder)
    found = [Finding("problem", str(fault), "mend the step") for fault in faults]
    advice = "make sure that the runner's machine has it"
    found += [Finding("warning", str(one), advice) for one in step_code.warnings(project, folder)]
    return project, found or [Finding("ok", f"{project_file.NAME} is valid")]


def _unapplied(client: "Client", project: Project) -> list[Finding]:
    try:
        changed = [change.key for change in client.apply(project, dry_run=True).changes]
    except ApiError as error:
        if error.is_temporary:
            what = f"the file is not compared with what is in force: {error}"
            return [Finding("warning", what, "ask again once that has passed")]
        what = f"the file cannot be applied as it is: {error}"
        return [Finding("warning", what, "see `tidegate apply --help`")]
    what = f"the file has changes that are not applied: {', '.join(changed[:10])}"
    return [Finding("warning", what, "`tidegate apply`")] if changed else []
