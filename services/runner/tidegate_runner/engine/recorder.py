"""Turns what has happened in a lane into its next append. Only one is in flight at a time."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from tidegate.model.events import (
    Alarm,
    Changes,
    LaneEvent,
    LaneState,
    Outcome,
    RunStarted,
    TriggerEvent,
    TriggersSkipped,
)
from tidegate.model.ledger import Ledger, in_parts, restated
from tidegate_runner.engine import run_events
from tidegate_runner.engine.cargo import Cargo
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.orders import Append, Edit, Judged, Raise
from tidegate_runner.engine.queues import Queues
from tidegate_runner.engine.runs import Run
from tidegate_runner.protocol import MAX_UNRECORDED_SECONDS

# Cycles that end within this time share an append.
SHARING_SECONDS = 0.025
_QUIET_SECONDS = 0.15
# An atomic batch holds up to 1,000 messages. So many outcomes weigh as much as one.
_MOST_EVENTS, _OUTCOMES_PER_WEIGHT = 300, 100
_ALARMS_AT_ONCE = 50
_ALARM_PAUSE = 2.0


class Recorder:
    def __init__(self, ledger: Ledger, queues: Queues, runner: str) -> None:
        self.ledger = ledger
        self._queues = queues
        self._runner = runner
        # This is the state as it will be stored next, apart from what the windows add to it.
        self.state = replace(ledger.head.state, alarms=[])
        self.due = NEVER
        self.in_flight: Append | None = None
        self._runs: dict[Run, None] = {}
        # In these runs only cycles have begun, which most often end before that is worth storing.
        self._quiet: dict[Run, float] = {}
        # These outcomes have had no run. They are listed by their queue, kind and webhook.
        self._skips: dict[tuple[str, str, str | None], list[Outcome]] = {}
        self._outcomes = 0
        self.cargo = Cargo(ledger.lane.flow_id)
        self._judged: list[Judged] = []
        self._alarms: dict[str, Alarm | None] = {one.id: one for one in ledger.head.state.alarms}
        self._raise_at = 0.0
        # The oldest outcome has waited since then: of those still to send, and of those in flight.
        self._since = self._sent_since = NEVER
        if self._alarms:
            self.due = 0

    def change(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)

    def soon(self, when: float) -> None:
        self.due = min(self.due, when)

    def announce(self, run: Run, now: Moment, *, at_once: bool) -> None:
        """Has the log say which of the run's cycles are in progress, or that it has ended."""
        if at_once or run.is_over:
            # The ends of runs share an append if outcomes of other runs have to go with it anyway.
            alone = at_once or self._runs.keys() <= {run}
            self.soon(now.clock if alone else now.clock + SHARING_SECONDS)
            self._runs[run] = None
            self._quiet.pop(run, None)
        elif run not in self._runs:
            self._quiet.setdefault(run, now.clock + _QUIET_SECONDS)

    def announce_all(self) -> None:
        self._runs |= dict.fromkeys(self._quiet)
        self._quiet, self.due = {}, 0

    @property
    def _quiet_due(self) -> float:
        return next(iter(self._quiet.values()), NEVER)

    def note(
        self, run: Run, trigger: TriggerEvent, outcome: Outcome, step: str, now: Moment
    ) -> None:
        run.outcomes.append(outcome)
        self._outcomes += 1
        # An outcome may have waited to be noted, as while the broker was away, and that counts too.
        ended = now.clock - max((now.time - outcome.finished_at).total_seconds(), 0)
        self._since = min(self._since, ended)
        self._runs[run] = None
        self._quiet.pop(run, None)
        # While a run waits for further triggers, its outcomes wait for its RunFinished.
        self.soon(
            min(max(now.clock + SHARING_SECONDS, run.lingers_until), ended + MAX_UNRECORDED_SECONDS)
        )
        if trigger.reply_to or trigger.traceparent:
            self._judged.append(Judged(run, trigger, outcome, step))

    def save(self, key: str, state: bytes, edit: Edit | None = None) -> None:
        """Has a key's state stored in the next batch, which has its cycle's outcome too."""
        self.cargo.save(key, state, edit)
        if not self.state.saves_state:
            self.change(saves_state=True)
        if edit:
            self.due = 0

    def skipped(
        self, queue: str, source: tuple[str, str | None], outcomes: list[Outcome], now: Moment
    ) -> None:
        self._skips.setdefault((queue, *source), []).extend(outcomes)
        self._outcomes += len(outcomes)
        self.soon(now.clock)

    @property
    def is_full(self) -> bool:
        """No outcome may be noted until the next append has left, which must hold them all."""
        waiting = len(self._runs) + self._outcomes // _OUTCOMES_PER_WEIGHT + self.cargo.weight
        return waiting >= _MOST_EVENTS

    def is_behind(self, now: Moment) -> bool:
        return now.clock - min(self._since, self._sent_since) >= MAX_UNRECORDED_SECONDS

    def is_due(self, now: Moment) -> bool:
        if self._quiet_due <= now.clock:
            self.announce_all()
        return self.due <= now.clock or self.is_full

    # Alarms

    def alarm(self, alarm: Alarm) -> None:
        self._alarms[alarm.id] = alarm

    def to_raise(self, now: Moment) -> Iterator[Raise]:
        if self.ledger.alarms and now.clock >= self._raise_at and not self.in_flight:
            pending = [one for one in self.ledger.alarms.values() if one.id not in self._alarms]
            if pending:
                self._raise_at = NEVER
                yield Raise(pending[:_ALARMS_AT_ONCE])

    def raised(self, asked: Raise, alarms: list[Alarm], now: Moment) -> None:
        self._raise_at = now.clock + _ALARM_PAUSE if len(alarms) < len(asked.alarms) else 0
        self._alarms |= {alarm.id: None for alarm in alarms}
        self.soon(now.clock if alarms else NEVER)

    @property
    def is_raising(self) -> bool:
        return self._raise_at == NEVER

    def wakes_at(self, now: Moment) -> float:
        again = self._raise_at if self.ledger.alarms and self._raise_at > now.clock else NEVER
        return NEVER if self.in_flight else min(self.due, self._quiet_due, again)

    # Appends

    def start(self, runs: list[Run]) -> Append:
        """Starts runs and changes nothing else, so that the plan can still refuse it."""
        head = self.ledger.head
        base = head.next_base
        state = replace(head.state, owner=self._runner)
        if not self.ledger.runs:
            state = replace(state, revision=max(state.revision, runs[0].terms.catalog.revision))
        for run in runs:
            current, *beside = run.running
            first = next(iter(run.strands)).taken[0].trigger
            run.started = RunStarted(
                **self._lane_fields(),
                run_id=run.id,
                runner=self._runner,
                kind=first.kind,
                webhook=first.webhook,
                queue=run.manner.queue,
                started_at=run.started_at,
                tick=run.tick.last if run.tick else None,
                current=current,
                beside=beside,
                steps=[step.label[:100] for step in run.terms.definition.steps],
                state=state,
                base=base,
            )
        terms, events = runs[0].terms, [run.started for run in runs if run.started]
        plan = terms.plan if runs[0].counted else None
        return self._send(Append([*events], plan=plan, zone=terms.catalog.timezone))

    def take_runs(self) -> list[Run]:
        """Returns the runs for the next `progress`, which has every outcome noted so far."""
        runs = sorted(self._runs, key=lambda run: run.reported == len(run.outcomes))
        fresh = sum(run.reported < len(run.outcomes) for run in runs)
        most = max(fresh, _MOST_EVENTS)
        self._runs = dict.fromkeys(runs[most:])
        return runs[:most]

    def progress(self, runs: list[Run], now: Moment) -> Append:
        head, (state, changes) = self.ledger.head, self._state_and_changes()
        open_runs = len(self.ledger.runs) - sum(run.is_over for run in runs)
        is_empty = not (open_runs or self._size_after(changes))
        gathering = self._queues.fed and self._queues.fed.gathering
        keeps_lane = open_runs or (gathering and gathering.is_costly and not is_empty)
        state = replace(state, owner=self._runner if keeps_lane else None)
        base = head.next_base
        before: dict[str, Any] = {"state": head.state, "base": base}
        events: list[LaneEvent] = [*self._skip_events(before)]
        events += (event for run in runs for event in run_events.news(run, now, before))
        # The changes come last, so that no reader sees a trigger as final before its outcome.
        *parts, last = in_parts(changes)
        events += (restated(self.ledger.lane, head.state, base, part) for part in parts)
        if parts or not events:
            events.append(restated(self.ledger.lane, state, base))
        events[-1] = replace(events[-1], state=state, changes=last, base=None if is_empty else base)
        append = self.cargo.load_onto(Append(events, judged=self._judged))
        self._skips, self._outcomes, self._judged, self._alarms = {}, 0, [], {}
        self._sent_since, self._since, self.due = self._since, NEVER, 0 if self._runs else NEVER
        return self._send(append)

    def _skip_events(self, state: dict[str, Any]) -> Iterator[TriggersSkipped]:
        fields = self._lane_fields() | state
        for (queue, kind, webhook), outcomes in self._skips.items():
            for part in run_events.portions(outcomes):
                yield TriggersSkipped(
                    **fields, kind=kind, queue=queue, webhook=webhook, triggers=part
                )

    def snapshot(self) -> Append:
        return self._send(Append(self.ledger.snapshot()))

    def _send(self, append: Append) -> Append:
        self.in_flight = append
        return append

    def stored(self, seq: int) -> None:
        """`seq` is that of the last event. A batch has no gaps."""
        assert self.in_flight
        for number, event in enumerate(self.in_flight.events, seq + 1 - len(self.in_flight.events)):
            self.ledger.evolve(number, event)
        self.in_flight, self._sent_since = None, NEVER

    def _lane_fields(self) -> dict[str, Any]:
        flow, flow_id, number = self.ledger.lane
        return {"flow": flow, "flow_id": flow_id, "lane_number": number}

    def _state_and_changes(self) -> tuple[LaneState, Changes]:
        places, keys = dict(self.state.places), {}
        read, finished = dict[str, int](), dict[str, int]()
        for queue, window in self._queues.windows.items():
            place, settled = window.progress.positions(window.read)
            places |= {queue: place} if place else {}
            read |= {queue: settled} if settled > place else {}
            finished |= {queue: window.finished} if window.finished > place else {}
            if changed := window.progress.changes(self.ledger.keys.get(queue, {})):
                keys[queue] = changed
        held = len(self._queues.fed.held) if self._queues.fed else 0
        revision = max(self.state.revision, self.ledger.head.state.revision)
        self.change(places=places, read=read, finished=finished, held=held, revision=revision)
        return self.state, Changes(keys, self._alarms)

    def _size_after(self, changes: Changes) -> int:
        tables: list[tuple[Any, Any]] = [(self.ledger.alarms, changes.alarms)]
        tables += ((self.ledger.keys.get(queue, {}), new) for queue, new in changes.keys.items())
        added = sum((new[name] is not None) - (name in old) for old, new in tables for name in new)
        return self.ledger.size - len(self.ledger.runs) + added
