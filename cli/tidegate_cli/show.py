"""Prints replies for people. What senders and steps wrote stays text, never markup or escapes."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec

from tidegate.basics.statuses import Status
from tidegate.replies import (
    Act,
    Applied,
    Attempt,
    Cause,
    FlowStatus,
    HeldKey,
    LogLine,
    RunDetail,
    RunStatus,
    StepStatus,
    TopicStatus,
    TriggerDetail,
    TriggerRun,
    TriggerStatus,
    WebhookStatus,
)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOURS = {"SUCCESS": "green", "active": "green", "RUNNING": "cyan", "WARNING": "yellow"}
_COLOURS |= {"ERROR": "red", "ERROR_SKIP": "red", "inactive": "red", "CANCELLED": "yellow"}
_COLOURS |= {"failed": "red", "cancelled": "yellow", "paused": "cyan"}
_SIGNS = {"added": "+", "changed": "~", "removed": "-"}
_NOTE_WIDTH = 100
_ATTEMPTS_SHOWN = 10
_EMITTED_SHOWN = 10
_BODY_SHOWN = 4000
# Steps that went these ways did no work, so they have no time worth showing.
_IDLE = {"journal": "from the journal", "passed over": "passed over", "paused": "paused"}
_encoder = msgspec.json.Encoder(decimal_format="number")


def _plain(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    text = "" if value is None else str(value)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: object) -> None:
    print(_plain(text), flush=True)


def complain(text: object) -> None:
    print(_plain(text), file=sys.stderr)


def json_text(value: object) -> str:
    return msgspec.json.format(_encoder.encode(value)).decode()


def one_line(value: object) -> str:
    return excerpt(_encoder.encode(value))


def as_json(value: object) -> None:
    print(json_text(value))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[_plain(value) for value in row] for row in rows]
    if not cells:
        return say(empty)
    used = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    grid = Table(*(headings[index] for index in used), box=None, pad_edge=False)
    for row in cells:
        grid.add_row(*(Text(row[index], _COLOURS.get(row[index], "")) for index in used))
    # The table is never narrowed, because an id or address that is cut or folded cannot be copied.
    console = Console(width=100_000)
    with console.capture() as capture:
        console.print(grid)
    return print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _brief(text: str | None) -> str:
    text = " ".join((text or "").split())
    return text if len(text) <= _NOTE_WIDTH else text[:_NOTE_WIDTH] + "..."


def changes(applied: Applied) -> None:
    for change in applied.changes:
        fields = f" ({', '.join(change.fields)})" if change.fields else ""
        say(f"{_SIGNS[change.action]} {change.key}{fields}")
    for name, url in applied.urls.items():
        say(f"{name} is at {url}")
    for warning in applied.warnings:
        say(f"Warning: {warning}")


def flows(items: list[FlowStatus]) -> None:
    counted = (Status.RUNNING, Status.SUCCESS, Status.WARNING, Status.ERROR)
    rows = []
    for flow in items:
        state = "active" if flow.active else "inactive"
        counts = [flow.waiting, *(flow.counts[status] for status in counted)]
        rare = [flow.paused or None, flow.held or None, flow.retrying or None]
        starts = (flow.webhook, flow.topic, flow.next_run)
        rows.append((flow.name, state, *starts, *counts, *rare, flow.url))
    headings = ("FLOW", "STATE", "WEBHOOK", "TOPIC", "NEXT RUN", "WAITING", *counted)
    table((*headings, "PAUSED", "HELD KEYS", "RETRYING KEYS", "URL"), rows, "No flows.")
    for flow in items:
        if flow.reason:
            say(f"\n{flow.name}: {flow.reason}\nResume it with: tidegate activate {flow.name}")
        if flow.held:
            say(f"\n{flow.name} has held keys. List them with: tidegate held {flow.name}")


def held(items: Sequence[HeldKey]) -> None:
    rows = [
        (
            _brief(k.key) or "-",
            k.trigger_id,
            k.attempts,
            k.behind,
            k.failed_at,
            _brief(k.last_error),
        )
        for k in items
    ]
    table(("KEY", "TRIGGER", "ATTEMPTS", "BEHIND IT", "FAILED", "ERROR"), rows, "No held keys.")
    if batches := [f"{k.trigger_id} ({k.batch:,})" for k in items if (k.batch or 0) > 1]:
        say(f"\nThese are only the first triggers of failed batches: {', '.join(batches)}.")
        say("Any member may be at fault. To find it, apply a smaller batch size and activate.")
        say("Then `tidegate discard` that one, and `tidegate retry` the first of the rest.")
    elif items:
        say("\nTry one again with `tidegate retry ID`, or free its key with `tidegate discard ID`.")


def webhooks(items: list[WebhookStatus]) -> None:
    rows = []
    for hook in items:
        state = "active" if hook.active else "inactive"
        url = hook.url and hook.url + ("?t=TOKEN" if hook.needs_token else "")
        refusal = next((f"{_plain(r.time)} {r.status} {r.reason}" for r in hook.refusals), None)
        awaited_by = ", ".join(hook.awaited_by)
        fed = ", ".join(hook.flows) or ("" if awaited_by else "none")
        rows.append((hook.name, state, url, fed, awaited_by, hook.waiting, refusal))
    headings = ("WEBHOOK", "STATE", "URL", "FLOWS", "AWAITED BY", "WAITING", "LAST REFUSAL")
    table(headings, rows, "No webhooks.")


def topics(items: list[TopicStatus]) -> None:
    rows = [
        (t.name, t.subject, ", ".join(t.flows), ", ".join(t.awaited_by), t.waiting) for t in items
    ]
    table(("TOPIC", "SUBJECT", "FLOWS", "AWAITED BY", "WAITING"), rows, "No topics.")


def excerpt(body: bytes) -> str:
    text = body[:_BODY_SHOWN].decode(errors="replace")
    return text if len(body) <= _BODY_SHOWN else f"{text}... ({len(body):,} bytes)"


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _took(run: RunStatus) -> str | None:
    if run.finished_at is None:
        return None
    return _duration((run.finished_at - run.started_at).total_seconds())


def runs(items: Sequence[RunStatus]) -> None:
    rows = [
        (r.id, r.flow, r.status, r.cycles, r.started_at, _took(r), _brief(r.error or r.reason))
        for r in items
    ]
    table(("RUN", "FLOW", "STATUS", "CYCLES", "STARTED", "TOOK", "NOTE"), rows, "No runs.")


def triggers(items: Sequence[TriggerStatus], flow: str | None = None) -> None:
    """With a flow, each status is the one that the trigger has in that flow."""
    rows = []
    for item in items:
        own = next((run for run in item.runs if run.flow == flow), None) or item
        flows, waits = ", ".join(run.flow for run in item.runs), own.waiting_for
        note = own.last_error or item.reason or (waits and f"waits for {waits}")
        note = "erased" if item.erased else note
        rows.append(
            (item.id, flows, own.status, item.received_at, item.size, _labels(item), _brief(note))
        )
    headings = ("TRIGGER", "FLOWS", "STATUS", "RECEIVED", "BYTES", "LABELS", "NOTE")
    table(headings, rows, "No triggers.")


def _labels(item: TriggerStatus) -> str:
    return _brief(" ".join(f"{name}:{value}" for name, value in item.labels.items()))


def failures(items: Sequence[Cause]) -> None:
    rows = [(c.cause, c.flow, c.state, c.count, c.failed_at, _brief(c.error)) for c in items]
    table(
        ("CAUSE", "FLOW", "STATE", "COUNT", "LATEST", "ERROR"),
        rows,
        "Nothing is parked, held or being retried. `tidegate doctor` names stopped flows.",
    )
    if items:
        say("\n`status`, `retry`, `replay` and `discard` take --cause and --flow.")


def acts(items: Sequence[Act]) -> None:
    rows = []
    for act in items:
        triggers = f"{act.count:,} triggers" if act.count > 1 else act.trigger_id
        rows.append((act.time, act.by, act.action, act.flow, _brief(triggers or act.target)))
    table(("TIME", "BY", "ACTION", "FLOW", "TO"), rows, "No acts.")


def awaited(run: TriggerRun) -> str | None:
    """Gives a pause's end in the terminal's time, as the log's times are."""
    if (pause := run.pause) is None:
        return run.waiting_for
    step, until = f'step "{pause.step}"', _plain(pause.until)
    if pause.webhook:
        return f'a delivery to "{pause.webhook}" in {step}, until {until}'
    return f"the end of {step}, at {until}"


def state(item: TriggerDetail) -> None:
    """Prints the status, and what each flow waits for or has as its result."""
    say(f"Trigger {item.id} is {item.status}{', and has been erased' * item.erased}")
    for name, value in item.labels.items():
        say(f"Label {name}: {value}")
    for replay in item.replays:
        say(f"Its replay {replay.id} is {replay.status}")
    for run in item.runs:
        several = len(item.runs) > 1
        if run.waiting_for:
            say(f"{f'In {run.flow} it' if several else 'It'} waits for {awaited(run)}")
        if run.batch and run.run_id:
            say(f"{run.flow} took it in the batch that begins with trigger {run.batch}")
        if run.result is not None:
            say(f"Result{f' of {run.flow}' * several}: {json_text(run.result)}")
    if not item.runs and item.waiting_for:
        say(f"It waits for {item.waiting_for}")
    elif not item.runs and item.status is Status.SUCCESS and item.topic:
        say(f'It is stored for the subscribers of "{item.topic}", and the flows that wait for it')
    elif not item.runs and item.status is Status.SUCCESS:
        say(f'It is stored for the flows that wait for a delivery to "{item.webhook}"')
    if item.caused_by:
        did = f'emitted it to "{item.topic}"' if item.topic else "has failed, which raised it"
        say(f"Trigger {item.caused_by} {did}")
    for event in item.emitted[:_EMITTED_SHOWN]:
        say(f'It emitted {event.id} to "{event.topic}"')
    if len(item.emitted) > _EMITTED_SHOWN:
        say("It emitted more, which --json lists up to 1,000")


def _step(step: StepStatus) -> list[object]:
    took = None if step.way in _IDLE else _duration(step.milliseconds / 1000)
    return [step.name, _IDLE.get(step.way, step.way), took]


def _attempts(items: list[Attempt], *, with_flow: bool) -> None:
    blocks, resumed = [], set[str]()
    for attempt in items:
        number = f"{attempt.attempt}{', resumed' * (attempt.flow in resumed)}"
        resumed.update(attempt.flow for step in attempt.steps if step.way == "paused")
        steps = list(map(_step, attempt.steps)) or [[None] * 3]
        block = [[None, None, None, *step, None] for step in steps]
        block[0][:3] = attempt.flow if with_flow else None, number, attempt.started_at
        block[-1][-1] = _brief(attempt.error)
        blocks.append(block)
    rows = [row for block in blocks[-_ATTEMPTS_SHOWN:] for row in block]
    table(("FLOW", "ATTEMPT", "STARTED", "STEP", "OUTCOME", "TOOK", "ERROR"), rows, "")
    if len(items) > _ATTEMPTS_SHOWN:
        say(f"These are the last {_ATTEMPTS_SHOWN} of {len(items)} attempts. --json has all.")


def trigger(item: TriggerDetail) -> None:
    state(item)
    if item.runs:
        rows = [(run.flow, run.status, run.attempts, run.run_id) for run in item.runs]
        print()
        table(("FLOW", "STATUS", "ATTEMPTS", "RUN"), rows, "")
    if item.attempts:
        print()
        _attempts(item.attempts, with_flow=len(item.runs) > 1)
    print()
    log(item.log)


def run(item: RunDetail) -> None:
    runs([item])
    print()
    log(item.log)


def is_news(line: LogLine) -> bool:
    """Leaves out the lines that only open and close a cycle."""
    return bool(line.step) or line.level != "INFO"


def log(lines: Sequence[LogLine], indent: str = "") -> None:
    several = len({line.flow for line in lines if line.flow}) > 1
    for line in lines:
        start = f"{indent}{line.time.astimezone().strftime('%H:%M:%S.%f')[:-3]} {line.level:<7} "
        start += f"[{line.flow}] " if several and line.flow else ""
        say(start + line.message.replace("\n", "\n" + " " * len(start)))
