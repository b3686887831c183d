"""The `send` command, which delivers to a webhook as its sender would."""

import contextlib
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import msgspec
import typer

from tidegate.basics.errors import CannotStart, suggest
from tidegate.bodies import forms
from tidegate.project import project_file, templates, tokens
from tidegate.project.definitions import Project
from tidegate.project.secrets import Secrets
from tidegate.replies import ApiError, Problem
from tidegate_cli import show
from tidegate_cli.commands import connect, following, options, requests

if TYPE_CHECKING:
    import httpx

commands = typer.Typer()


@commands.command()
def send(
    name: Annotated[
        str, typer.Argument(metavar="WEBHOOK", autocompletion=options.names_of("webhooks"))
    ],
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]", help="The body, or - for standard input. By default it is {}."
        ),
    ] = None,
    headers: requests.Headers = None,
    query: requests.Query = None,
    wait: options.Wait = False,
    env_file: options.EnvFile = None,
    json: options.Json = False,
) -> None:
    """Send a delivery, with the webhook's token and a valid signature."""
    from tidegate_cli import signing

    client = connect.client()
    project, (folder, used_file) = client.project(), connect.local_project()
    if (webhook := project.webhooks.get(name)) is None:
        topic = f"; `tidegate emit {name}` adds to that topic" if name in project.topics else ""
        raise CannotStart(f'there is no webhook "{name}"{topic or suggest(name, project.webhooks)}')
    secrets, verify = Secrets(folder, env_file or used_file), webhook.verify
    usual = forms.URLENCODED if verify and verify.scheme == "twilio" else requests.JSON
    given = requests.headers(headers, file, usual)
    empty = b"{}" if given["content-type"] == requests.JSON else b""
    body = requests.body(file, given["content-type"]) if file else empty
    delivery = signing.Outgoing(given, requests.query(query), body)
    if webhook.token and "authorization" not in given:
        token = _token(name, webhook.token, project, folder, secrets)
        given["authorization"] = f"Bearer {token}"
    if not (url := client.webhook(name).url):
        raise CannotStart("only the admin token gets a webhook's address")
    if verify:
        delivery = signing.signed(verify, _secret(verify.secrets, project, secrets), url, delivery)
    # The public address may lead to a proxy that cannot be reached from here.
    address = f"{client.url}/hooks/{urlsplit(url).path.partition('/hooks/')[2]}"
    methods = webhook.allowed_methods
    reply = _deliver("POST" if "POST" in methods else methods[0], address, *delivery)
    trigger_id = reply.headers.get("Tidegate-Trigger-Id")
    if not (reply.is_success or trigger_id):
        raise ApiError(reply.status_code, f"the webhook answered {_refusal(reply)}")
    if not json:
        show.say(f"{reply.status_code} {reply.text}".strip())
    if wait and trigger_id:
        following.until_done(client, trigger_id, json=json)
    elif json:
        show.as_json({"triggerId": trigger_id, "status": reply.status_code, "body": reply.text})
    raise typer.Exit(reply.is_error)


def _secret(named: list[str], project: Project, secrets: Secrets) -> str:
    variables = [project.variables[templates.sole_name(one) or ""] for one in named]
    if value := next(filter(None, map(secrets.value, variables)), None):
        return value
    raise CannotStart(f"{named[0]} has no value here: {secrets.why_empty(variables[0])}")


def _token(name: str, stored: str, project: Project, folder: Path, secrets: Secrets) -> str:
    """Of a literal token only the hash is stored, so it is looked up in the file."""
    if templates.sole_name(stored):
        return _secret([stored], project, secrets)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        written = tomllib.loads((folder / project_file.NAME).read_text("utf-8-sig"))
        if tokens.hashed((token := str(written["webhooks"][name]["token"])).encode()) == stored:
            return token
    raise CannotStart(
        f"the webhook's token is not the one in {project_file.NAME}, as after a rotation; "
        "give it with --header 'Authorization: Bearer TOKEN'"
    )


def _deliver(
    method: str, address: str, headers: dict[str, str], query: str, body: bytes
) -> "httpx.Response":
    import httpx

    from tidegate.client.clients import transport_settings

    encoded = {name.encode(): one.encode(errors="surrogateescape") for name, one in headers.items()}
    url = f"{address}?{query}" if query else address
    try:
        with httpx.Client(**transport_settings(address)) as client:
            return client.request(method, url, headers=encoded, content=body)
    except httpx.HTTPError as error:
        raise ApiError(0, f"no answer from the webhook: {type(error).__name__}") from None


def _refusal(reply: "httpx.Response") -> str:
    try:
        return f"{reply.status_code}: {msgspec.json.decode(reply.content, type=Problem).detail}"
    except msgspec.DecodeError:
        return str(reply.status_code)
