"""Emits the tracing spans of a finished cycle and of its steps."""

from datetime import timedelta

from tidegate.model.events import Outcome, RunStarted, TriggerEvent
from tidegate.service import traces
from tidegate.service.traces import Span
from tidegate_runner.protocol import cycle_span


def emit(run: RunStarted, trigger: TriggerEvent, outcome: Outcome) -> None:
    if (cycle := cycle_span(run.run_id, trigger)) is None:
        return
    facts: dict[str, str | int] = {
        "tidegate.flow": run.flow,
        "tidegate.run_id": run.run_id,
        "tidegate.trigger_id": outcome.id,
        "tidegate.attempt": outcome.attempt,
    }
    times, parent = (outcome.started_at, outcome.finished_at), Span.of(trigger.traceparent)
    state = traces.state(trigger.headers)
    traces.emit(f"cycle {run.flow}", cycle, parent, times, facts, outcome.error, state)
    began = outcome.started_at
    for number, (label, took) in enumerate(zip(run.steps, outcome.steps, strict=False), 1):
        ended, span = began + timedelta(milliseconds=took), cycle.child(number)
        error = outcome.error if number == len(outcome.steps) else None
        traces.emit(f"step {label}", span, cycle, (began, ended), facts, error, state)
        began = ended
