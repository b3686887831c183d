"""Commands that create, check, apply and export the project file, and print schemas."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tidegate.project import local_values, project_file, python_files
from tidegate.project.secrets import Secrets
from tidegate_cli import show, starter, step_code
from tidegate_cli.commands import connect, options
from tidegate_cli.up import discovery

commands = typer.Typer()


@commands.command()
def init(
    folder: options.Folder = Path(),
    example: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help=f"Start from one of: {', '.join(starter.examples())}.",
            autocompletion=starter.examples,
        ),
    ] = starter.PLAIN,
    json: options.Json = False,
) -> None:
    """Write a small project to start from, with a test."""
    files = starter.write(folder, example)
    if json:
        return show.as_json({"files": list(map(str, files))})
    show.say(f"Wrote {', '.join(path.name for path in files)} to {folder.absolute()}.")
    for warning in local_values.warnings(project_file.load(folder), Secrets(folder)):
        show.complain(f"Warning: {warning}")
    return show.say(f"Run it with: tidegate up --watch {shlex.quote(str(folder))}")


@commands.command()
def check(
    folder: options.Folder = Path(), env_file: options.EnvFile = None, json: options.Json = False
) -> None:
    """Check the project file, offline and without running any of its code."""
    folder = options.project_folder((folder == Path() and discovery.project_around()) or folder)
    project = step_code.checked_project(folder)
    warnings = local_values.warnings(project, Secrets(folder, env_file))
    warnings += map(str, step_code.warnings(project, folder))
    counts = {"flows": len(project.flows), "webhooks": len(project.webhooks)}
    counts["topics"] = len(project.topics)
    if json:
        return show.as_json({"ok": True, **counts, "warnings": warnings})
    for warning in warnings:
        show.complain(f"Warning: {warning}")
    summary = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
    return show.say(f"{folder / project_file.NAME} is valid ({summary})")


@commands.command()
def apply(
    folder: options.Folder = Path(),
    force: options.Force = False,
    discard_waiting: options.DiscardWaiting = False,
    dry_run: Annotated[bool, options.flag("dry-run", "Only show what would change.")] = False,
    json: options.Json = False,
) -> None:
    """Put the project file into force, all or nothing, and reload Python code."""
    folder = options.project_folder(folder)
    project = step_code.checked_project(folder)
    code = python_files.digest(python_files.read(folder))
    applied = connect.client(folder).apply(
        project, force=force, discard_waiting=discard_waiting, dry_run=dry_run, code=code
    )
    if json:
        return show.as_json(applied)
    show.changes(applied)
    if dry_run:
        return show.say("Nothing was applied.")
    outcome = "Applied" if applied.changes else "No changes"
    if applied.warnings:
        return show.say(f"{outcome}{'' if applied.changes else ' to the definitions'}.")
    return show.say(f"{outcome}. Python code is reloaded.")


@commands.command()
def export(json: options.Json = False) -> None:
    """Print the definitions in force as a project file, with edits made in the console."""
    project = connect.client().project()
    if json:
        return show.as_json(project)
    # It is written as bytes, since TOML is UTF-8 whatever the terminal's encoding.
    return typer.echo(project_file.render(project).encode(), nl=False)


@commands.command()
def schema(
    which: Annotated[Literal["project", "events", "asyncapi"], typer.Argument()] = "project",
) -> None:
    """Print the JSON Schema of tidegate.toml or of the events, or the AsyncAPI document."""
    from tidegate.model import json_schemas

    if which == "asyncapi" and (folder := discovery.project_around()):
        return show.as_json(json_schemas.asyncapi(project_file.load(folder).topics))
    return show.as_json(getattr(json_schemas, which)())
