"""Prints what a flow under `tidegate try` does to other systems, and with --send does it."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tidegate.basics.statuses import SUCCEEDED, Status
from tidegate.bodies import encoding, forms
from tidegate.model.events import Emitted
from tidegate.project.definitions import Project
from tidegate.rehearsal.rehearsal import pretended, variables_of
from tidegate.rehearsal.stand_ins import Request
from tidegate.replies import ApiError
from tidegate.steps.errors import StepFailed
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate_cli import show
from tidegate_cli.commands import connect
from tidegate_cli.up import discovery

if TYPE_CHECKING:
    from tidegate.client import Client

_EVENTS_SHOWN = 20


class Effects:
    def __init__(
        self, project: Project, folder: Path, mask: Callable[[str], str], *, sends: bool
    ) -> None:
        self._project = project
        self._mask = mask
        self._events = 0
        self._client: Client | None = None
        self._why_not = ""
        try:
            self._client = connect.client(folder) if sends else None
        except discovery.NotFound:
            self._why_not = ", if Tidegate were running"

    def shown(self, body: bytes) -> str:
        """Masks it before it is cut, since half a secret would not be found."""
        return show.excerpt(self._mask(body.decode(errors="replace")).encode())

    def request(self, request: Request) -> None:
        if not request.sent:
            lines = [f"{name}: {value}" for name, value in request.headers.items()]
            body = self.shown(request.body)
            first = f"Would send {request.method} {request.url}"
            show.say(self._mask("\n    ".join(filter(None, (first, *lines, body)))))

    def emit(self, event: Emitted) -> None:
        self._events += 1
        if self._client:
            self._client.emit(
                event.topic, json.loads(bytes(event.body), parse_float=encoding.number), event.id
            )
        if self._events <= _EVENTS_SHOWN:
            did = "Emitted" if self._client else "Would emit"
            show.say(f'{did} to "{event.topic}"{self._why_not}: {self.shown(bytes(event.body))}')
        elif self._events == _EVENTS_SHOWN + 1:
            show.say("There are more events, which --json lists.")

    async def start_child(self, wanted: ChildWanted) -> ChildResult:
        given = variables_of(wanted)
        if self._client is None:
            shown = {n: v.filename if isinstance(v, forms.Upload) else v for n, v in given.items()}
            told = self._mask(encoding.as_json(shown))
            show.say(f'Would start "{wanted.flow}"{self._why_not}: {told}')
            return pretended(wanted)
        table = self._project.variables | self._project.flows[wanted.flow].variables
        texts = {
            name: value
            if isinstance(value, forms.Upload)
            else (encoding.as_json if table[name].type == "json" else encoding.as_text)(value)
            for name, value in given.items()
        }
        try:
            trigger = self._client.trigger(self._client.start(wanted.flow, texts))
            while wanted.wait and not trigger.at_rest:
                trigger = await asyncio.to_thread(self._client.trigger, trigger.id, 1)
        except ApiError as error:
            raise StepFailed(str(error)) from None
        if not wanted.wait:
            return ChildResult(trigger.id, Status.QUEUED)
        has_failed = trigger.status not in SUCCEEDED
        error_text = trigger.last_error or f"it is {trigger.status}"
        return ChildResult(trigger.id, trigger.status, error_text if has_failed else None)
