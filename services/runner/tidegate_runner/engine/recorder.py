"""Turns what has happened in a lane into its next append. Only one is in flight at a time."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tidegate.basics.units import KIB
from tidegate.model.events import (
    Alarm,
    Changes,
    Emission,
    EventsEmitted,
    LaneEvent,
    LaneState,
    Outcome,
    RunEvent,
    RunFinished,
    RunProgressed,
    RunStarted,
    StatesSaved,
    TriggerEvent,
    TriggerParked,
    TriggerPaused,
    TriggersSkipped,
)
from tidegate.model.ledger import Ledger, in_parts, restated
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.orders import Append, Edit, Judged, Raise
from tidegate_runner.engine.queues import Queues
from tidegate_runner.engine.runs import Run
from tidegate_runner.protocol import MAX_UNRECORDED_SECONDS

# Cycles that end within this time share an append.
SHARING_SECONDS = 0.025
_QUIET_SECONDS = 0.15
# An atomic batch holds up to 1,000 messages. A large copy of a trigger counts for several.
_MOST_EVENTS, _BYTES_PER_WEIGHT = 300, 24 * KIB
# More step times could take RunFinished over an event's 1 MiB. RunProgressed has them already.
_MAX_STEP_TIMES = 20_000
_EMITTED_BYTES, _SAVED_BYTES = 96 * KIB, 256 * KIB
_emission = msgspec.json.Decoder(Emission)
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
        self._skips: list[TriggersSkipped] = []
        self._copies: list[TriggerParked | TriggerPaused] = []
        self._copies_weight = 0
        self._emitted: list[EventsEmitted] = []
        self._emitted_bytes = 0
        self._saved: list[StatesSaved] = []
        self._saved_bytes = 0
        self._edits: list[Edit] = []
        # These keys have a newer state in these events than in the runner's file.
        self.unfolded: dict[str, StatesSaved] = {}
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
        self._since = min(self._since, now.clock)
        self._runs[run] = None
        self._quiet.pop(run, None)
        # While a run waits for further triggers, its outcomes wait for its RunFinished.
        self.soon(max(now.clock + SHARING_SECONDS, run.lingers_until))
        if trigger.reply_to or trigger.traceparent:
            self._judged.append(Judged(run, trigger, outcome, step))
        if outcome.parked:
            lane, queue = self.ledger.lane, run.manner.queue
            self.keep(TriggerParked(lane.flow, lane.flow_id, queue, outcome, trigger.as_received()))

    def keep(self, copy: TriggerParked | TriggerPaused) -> None:
        """Has the copy stored in one batch with its outcome."""
        past = copy.trigger.past
        size = len(copy.trigger.body) + (sum(map(len, past.journal.values())) if past else 0)
        self._copies.append(copy)
        self._copies_weight += 1 + size // _BYTES_PER_WEIGHT

    def emit(self, emission: bytes, revision: int) -> None:
        """Has a cycle's events stored in one batch with its outcome. Small ones share an event."""
        if (
            not self._emitted
            or self._emitted_bytes + len(emission) > _EMITTED_BYTES
            or self._emitted[-1].revision != revision
        ):
            self._emitted.append(EventsEmitted(self.ledger.lane.flow_id, [], revision))
            self._emitted_bytes, self._copies_weight = 0, self._copies_weight + 1
        self._emitted[-1].emissions.append(_emission.decode(emission))
        self._emitted_bytes += len(emission)
        self._copies_weight += len(emission) // _BYTES_PER_WEIGHT

    def save(self, key: str, state: bytes, edit: Edit | None = None) -> None:
        """Has a key's state stored in the next batch, which has its cycle's outcome too."""
        if not self._saved or self._saved_bytes >= _SAVED_BYTES:
            self._saved.append(StatesSaved(self.ledger.lane.flow_id, {}))
            self._saved_bytes, self._copies_weight = 0, self._copies_weight + 1
        self._saved[-1].states[key], self.unfolded[key] = state, self._saved[-1]
        self._saved_bytes += len(key) + len(state)
        self._copies_weight += len(state) // _BYTES_PER_WEIGHT
        if not self.state.saves_state:
            self.change(saves_state=True)
        if edit:
            self._edits.append(edit)
            self.due = 0

    def folded(self, append: Append) -> None:
        """Call it once the runner's file has the append's states."""
        for event in append.saved:
            for key in event.states:
                if self.unfolded.get(key) is event:
                    del self.unfolded[key]

    def skipped(self, queue: str, outcomes: list[Outcome]) -> None:
        lane, state = self._lane_fields(), self.state
        skip = TriggersSkipped(**lane, kind="schedule", queue=queue, state=state, triggers=outcomes)
        self._skips.append(skip)
        self.due = 0

    @property
    def is_full(self) -> bool:
        """No outcome may be noted until the next append has left, which must hold them all."""
        waiting = len(self._runs) + len(self._skips) + self._copies_weight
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
        state = replace(state, owner=self._runner if open_runs else None)
        base = head.next_base
        before = {"state": head.state, "base": base}
        events: list[LaneEvent] = [replace(skip, **before) for skip in self._skips]
        events += (_event(run, now, before) for run in runs)
        # The changes come last, so that no reader sees a trigger as final before its outcome.
        *parts, last = in_parts(changes)
        events += (restated(self.ledger.lane, head.state, base, part) for part in parts)
        if parts or not events:
            events.append(restated(self.ledger.lane, state, base))
        is_empty = not (open_runs or self._size_after(changes))
        events[-1] = replace(events[-1], state=state, changes=last, base=None if is_empty else base)
        append = Append(
            events,
            tuple(self._copies),
            tuple(self._emitted),
            tuple(self._saved),
            tuple(self._edits),
            judged=tuple(self._judged),
        )
        self._skips, self._copies, self._judged, self._alarms = [], [], [], {}
        self._copies_weight, self._emitted, self._saved, self._edits = 0, [], [], []
        self._sent_since, self._since, self.due = self._since, NEVER, 0 if self._runs else NEVER
        return self._send(append)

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
            place, settled = window.positions()
            places |= {queue: place} if place else {}
            read |= {queue: settled} if settled > place else {}
            last = max(window.finished, self.state.finished.get(queue, 0))
            finished |= {queue: last} if last > place else {}
            if changed := window.changes(self.ledger.keys.get(queue, {})):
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


def _event(run: Run, now: Moment, state: dict[str, Any]) -> RunEvent:
    fields = {name: getattr(run.started, name) for name in _CARRIED} | state
    reported, run.reported = run.reported, len(run.outcomes)
    if not run.is_over:
        running, fresh = run.running, run.outcomes[reported:]
        fields |= {"current": next(iter(running), None), "beside": running[1:]}
        return RunProgressed(**fields, opened=run.opened, triggers=fresh)
    ended = run.outcomes
    if sum(len(o.steps) for o in ended) > _MAX_STEP_TIMES:
        ended = [
            replace(o, steps=[], recalled=[], passed_over=[]) for o in ended[:reported]
        ] + ended[reported:]
    return RunFinished(
        **fields,
        status=run.status,
        finished_at=now.time,
        triggers=ended,
        reported=reported,
        reason=run.reason,
    )


_CARRIED = set(RunEvent.__struct_fields__) - {"state", "base", "changes", "current", "beside"}
