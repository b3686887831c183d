"""Takes over the runs that a dead runner has left open, and the failures that format 1 stored."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tidegate.model.events import RunEvent, RunProgressed, RunStarted, TriggerEvent
from tidegate_runner.engine import reading, verdicts
from tidegate_runner.engine.consequences import Report
from tidegate_runner.engine.engine import Engine
from tidegate_runner.engine.key import Key, Taken, Waiting
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.orders import Read
from tidegate_runner.engine.runs import MAX_CYCLES, Cause, Manner, Phase, Run, Strand
from tidegate_runner.engine.window import KNOWN_PER_KEY
from tidegate_runner.protocol import Ended

KILLS_THE_RUNNER = "the runner died during this cycle again, while nothing else ran"


class Abandoned(NamedTuple):
    events: Sequence[RunEvent]
    # These are the triggers whose cycles were in progress, and the ids of those cancelled.
    triggers: Mapping[int, TriggerEvent]
    cancelled: Collection[str | None]


# This names a trigger by its queue and sequence.
Stored = tuple[str, int]


def reads(
    engine: Engine,
    runs: Sequence[Sequence[RunEvent]],
    now: Moment,
    journalled: Collection[Stored] = (),
) -> Iterator[Read]:
    """Yields what must be read before `adopt`. Each is to be carried out before the next."""
    reach = {queue: one.seq for queue, one in engine.recorder.state.failures.items()}
    for *_, last in runs:
        reach[last.queue] = max(reach.get(last.queue, 0), *last.running, 0)
    for queue, seq in journalled:
        reach[queue] = max(reach.get(queue, 0), seq)
    for queue in reach.keys() & engine.terms.queues:
        engine.queues.wake(queue, now)
        window, before = engine.queues.windows[queue], -1
        while window.gathering and window.needy:
            yield Read(queue, reading.reread_from(window), KNOWN_PER_KEY, again=window.read)
        while before < window.read < reach[queue]:
            before = window.read
            yield Read(queue, reading.read_from(window), KNOWN_PER_KEY)


def adopt(
    engine: Engine,
    abandoned: Sequence[Abandoned],
    cause: Cause,
    now: Moment,
    journalled: Collection[Stored] = (),
) -> list[Stored]:
    """Returns those of the triggers with a journal that are next in their keys."""
    windows = engine.queues.windows.values()
    firsts = {key.seqs[0]: key for window in windows for key in window.keys.values() if key.seqs}
    if failures := engine.recorder.state.failures:
        for failure in failures.values():
            if key := firsts.get(failure.seq):
                key.window.fail(key, failure)
        engine.recorder.change(failures={})
        engine.queues.follow(engine.terms, now)
    whose = {key.journal_of(seq): key for seq, key in firsts.items()}
    kept = [(queue, seq) for queue, seq in journalled if seq in whose]
    for key in (whose[seq] for _, seq in kept):
        key.window.fail(key, verdicts.cut_off(key))
    for one in abandoned:
        _adopt_run(engine, one, firsts, cause, now)
    engine.admission.careful = MAX_CYCLES * len(abandoned) if cause is Cause.RUNNER_DIED else 0
    return kept


def _adopt_run(
    engine: Engine, abandoned: Abandoned, firsts: dict[int, Key], cause: Cause, now: Moment
) -> None:
    started, last = abandoned.events[0], abandoned.events[-1]
    assert isinstance(started, RunStarted)
    # Its tick, if it has one, stays in its queue and goes on in another run.
    manner = Manner(started.queue, shared=False)
    run = Run(started.run_id, engine.terms, manner, None, None, 0, False, started.started_at)
    run.phase, run.started, run.closed, run.cause = Phase.OPEN, started, True, cause
    run.opened = engine.recorder.ledger.runs[run.id][0]
    for event in abandoned.events:
        run.outcomes += event.triggers if isinstance(event, RunProgressed) else ()
    run.reported, engine.runs[run.id] = len(run.outcomes), run
    engine.recorder.announce(run, now, at_once=True)
    if started.tick:
        engine.recorder.change(prepaid=started.tick)
    began = max((o.finished_at for o in run.outcomes), default=started.started_at)
    for seq in last.running:
        # A trigger is not its key's first if the outcome of an earlier one died with the runner.
        key, trigger = firsts.pop(seq, None), abandoned.triggers.get(seq)
        if key is None or trigger is None or key.name in key.window.blocked:
            continue
        key.busy = True
        is_batch = key.window.gathering and key.window.gathering.makes_batches
        members = filter(abandoned.triggers.__contains__, key.seqs if is_batch else ())
        batch = [Waiting(member, abandoned.triggers[member]) for member in members]
        engine.admission.add(strand := Strand(run, [Taken(key, seq, trigger)], batch))
        ended = Ended(0, began, now.time, interrupted=True)
        died = cause is Cause.RUNNER_DIED
        if strand.is_meant_by(abandoned.cancelled):
            strand.cause = Cause.CANCELLED
        elif died and verdicts.manner(key, engine.terms).alone:
            engine.report(Report(strand, Ended(0, began, now.time, error=KILLS_THE_RUNNER), True))
            continue
        engine.report(Report(strand, ended, True, cause, crashed=died))
