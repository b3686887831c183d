"""Defines the `Context` that a Python step is called with, and the `Trigger` within it."""

import contextlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import msgspec
from msgspec.structs import replace
from multidict import CIMultiDict, CIMultiDictProxy, MultiDict, MultiDictProxy
from propcache import cached_property

from tidegate.basics import wall_clock
from tidegate.basics.errors import suggest
from tidegate.bodies import charsets, flow_responses, forms, json_documents
from tidegate.model.events import Level, TriggerEvent
from tidegate.project import form_fields
from tidegate.project.selectors import Request

Callback = Callable[[], object]
P = ParamSpec("P")
T = TypeVar("T")

_document = msgspec.json.Decoder(msgspec.Raw)


class Permanent(Exception):
    """A step raises this when trying again would not help, so the flow's `retry` is skipped."""


class Trigger:
    """One request to do a flow's work. Repeated keys are reached with `getall(name)`."""

    def __init__(self, event: TriggerEvent, body: bytes | None) -> None:
        """Only a delivery that was waited for can be without its body."""
        self._event = event
        self._body = body
        self._folder: Path | None = None
        self.id: str = event.trigger_id
        self.kind: str = event.kind
        self.method: str = event.method
        self.received_at: datetime = event.received_at
        self.due_at: datetime | None = event.due_at
        self.query_string: str = event.query

    @classmethod
    def for_steps(cls, event: TriggerEvent, body: bytes) -> "Trigger":
        # A manual start's request only carries its variables, and is not for steps to forward.
        is_bare = event.kind in ("manual", "flow")
        return cls(replace(event, headers=[]), b"") if is_bare else cls(event, body)

    @property
    def body(self) -> bytes:
        if self._body is None:
            raise Permanent("the delivery's body was too large for the journal, or has expired")
        return self._body

    @body.setter
    def body(self, body: bytes) -> None:
        self._body = body

    @property
    def stored(self) -> tuple[TriggerEvent, bytes | None]:
        return self._event, self._body

    def text(self) -> str:
        """Returns the body, decoded in its declared charset and without a byte-order mark."""
        return charsets.decode(self._event.content_type, self.body)

    def json(self, **options: Any) -> Any:
        """Parses the body, or a form's only field `payload`. Options go to `json.loads`."""
        return json.loads(self._json_text(), **options)

    def _json_text(self) -> str:
        payload = self._request.payload
        if payload is None:
            text = self.text()
        else:
            text = form_fields.legible("payload", payload, self._request)
        return json_documents.mend(text.encode()).decode() if "\\u" in text else text

    def as_item(self) -> bytes:
        """Returns the body for a batch's array: JSON as it is, a form as a table, or else text."""
        try:
            return self._as_json()
        except ValueError as error:
            raise Permanent(f"the body of trigger {self.id} cannot be read: {error}") from None

    def _as_json(self) -> bytes:
        with contextlib.suppress(ValueError, RecursionError):
            return bytes(_document.decode(self._json_text()))
        if any(isinstance(value, forms.Upload) for _, value in self._request.parts):
            raise ValueError("it has files, which only a Python step can take")
        fields = {name: self.form.getall(name) for name in self.form}
        table = {name: all_ if len(all_) > 1 else all_[0] for name, all_ in fields.items()}
        return msgspec.json.encode(table or self.text())

    @cached_property
    def headers(self) -> CIMultiDictProxy[str]:
        return CIMultiDictProxy(CIMultiDict(self._event.headers))

    @cached_property
    def query(self) -> MultiDictProxy[str]:
        return form_fields.of(
            forms.pairs(query := self._event.query), Request([], query, io.BytesIO())
        )

    @cached_property
    def form(self) -> MultiDictProxy[str]:
        given = [(n, v) for n, v in self._request.parts if isinstance(v, str)]
        return form_fields.of(given, self._request)

    @cached_property
    def files(self) -> MultiDictProxy[Path]:
        """Holds the uploads under their original names. They are deleted when the cycle ends."""
        uploads = [(n, v) for n, v in self._request.parts if isinstance(v, forms.Upload)]
        return MultiDictProxy(MultiDict((name, self.save(*upload)) for name, upload in uploads))

    @cached_property
    def _request(self) -> Request:
        return Request(self._event.headers, self._event.query, io.BytesIO(self.body))

    def save(self, name: str, content: bytes) -> Path:
        """Writes a file that lasts until the cycle ends."""
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="tidegate-"))
        path = Path(tempfile.mkdtemp(dir=self._folder)) / forms.safe_filename(name)
        path.write_bytes(content)
        return path

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class Results(list[Any]):
    """What the earlier steps returned, by index or by name."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = names

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, str):
            if which not in (earlier := self._names[: len(self)]):
                raise KeyError(f'no earlier step is named "{which}"{suggest(which, earlier)}')
            which = earlier.index(which)
        return super().__getitem__(which)


class Context:
    """One cycle of a flow: its trigger and variables, its log, and its commit and rollback."""

    def __init__(
        self,
        *,
        trigger: Trigger,
        flow: str,
        run_id: str,
        attempt: int,
        variables: dict[str, Any],
        actual_runtime: datetime,
        last_runtime: datetime | None,
        write: Callable[[Level, str], None],
        batch: list[Trigger] | None = None,
    ) -> None:
        self.trigger = trigger
        # These are in the order of their arrival, so `trigger` is the last.
        self.triggers = batch or [trigger]
        self._is_batch = batch is not None
        self.flow = flow
        self.run_id = run_id
        self.attempt = attempt
        self.variables = variables
        self.results = Results()
        self.call_once: Callable[..., Any] = _outside_a_cycle
        self.get_state: Callable[[], Any] = _outside_a_cycle
        self.set_state: Callable[[Any], None] = _outside_a_cycle
        self.add_event: Callable[[str, Any, object], None] = _outside_a_cycle
        # If traces are on, these two identify the span of the step in progress.
        self.traceparent: str | None = None
        self.tracestate: str | None = None
        self.warned = False
        self.response: flow_responses.Response | None = None
        self.commits: list[Callback] = []
        self.rollbacks: list[Callback] = []
        self.runtimes = (actual_runtime, last_runtime)
        self._write = write

    @property
    def props(self) -> dict[str, datetime | None]:
        actual, last = self.runtimes
        return {
            "prop_current_timestamp": wall_clock.now(),
            "prop_actualruntime": actual,
            "prop_actual_runtime": actual,
            "prop_lastruntime": last,
        }

    @property
    def forwarded(self) -> Trigger:
        """Has the body that HTTP and command steps pass on."""
        return self._array if self._is_batch else self.trigger

    @cached_property
    def _array(self) -> Trigger:
        items = b",".join(one.as_item() for one in self.triggers if one.body.strip())
        event = replace(self.trigger.stored[0], headers=[("content-type", "application/json")])
        return Trigger(event, b"[%b]" % items)

    @property
    def state(self) -> dict[str, Any]:
        """Holds JSON for this flow and the trigger's key. It is saved if the cycle commits."""
        state: dict[str, Any] = self.get_state()
        return state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self.set_state(state)

    def log(self, text: object) -> None:
        self._write("INFO", str(text))

    def warn(self, text: object) -> None:
        """Logs a warning and makes the cycle end WARNING."""
        self.warned = True
        self._write("WARNING", str(text))

    def respond(
        self, *, status: int = 200, headers: Mapping[str, object] | None = None, body: Any = None
    ) -> None:
        """Sets the response that the sender gets after commit. A dict or list goes as JSON."""
        self.response = flow_responses.build(status, headers or {}, body)

    def once(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls the function, unless an earlier attempt has, and returns its JSON result.

        Await this if the function is async. A name that is used again in one attempt is numbered.
        """
        result: T = self.call_once(name, function, *args, **kwargs)
        return result

    def emit(self, topic: str, body: Any, id: object = None) -> None:
        """Adds a JSON event to the topic if the cycle commits. One with a known `id` is dropped."""
        self.add_event(topic, body, id)

    def on_commit(self, callback: Callback) -> Callback:
        """Calls `callback()` once every step has succeeded. It may be async."""
        self.commits.append(callback)
        return callback

    def on_rollback(self, callback: Callback) -> Callback:
        """Calls `callback()` if the cycle fails, latest first. It may be async."""
        self.rollbacks.append(callback)
        return callback


def _outside_a_cycle(*_: object, **__: object) -> None:
    raise RuntimeError("this needs a cycle; in a test, run the step with tidegate.testing.run")
