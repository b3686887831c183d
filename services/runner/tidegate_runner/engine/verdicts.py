"""Judges how a cycle ended, and how a trigger that has been in crashes may run again."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from tidegate.basics.statuses import Status
from tidegate.model import outcomes
from tidegate.model.events import Failure, Outcome, ParkedBatch
from tidegate_runner.engine import retries
from tidegate_runner.engine.key import Key, Taken, Waiting
from tidegate_runner.engine.runs import Cause, Manner, Strand
from tidegate_runner.engine.terms import Terms
from tidegate_runner.protocol import Ended

# After this many deaths of a runner during its cycle, a trigger runs alone.
ALONE_AFTER = 4


def outcome(
    taken: Taken, ended: Ended, cause: Cause | None, terms: Terms, chance: float
) -> Outcome | None:
    """Returns None if Tidegate's own trouble ended the cycle, since that uses up no attempt."""
    key, seq, trigger = taken
    before = key.failure
    more: dict[str, Any] = {"attempt": before.attempts + 1 if before else 1, "steps": ended.steps}
    if ended.recalled or ended.passed_over:
        more |= {"recalled": ended.recalled, "passed_over": ended.passed_over}
    if ended.pause:
        status, more["pause"] = Status.SCHEDULED, ended.pause.pause
    elif ended.filtered:
        status, more["reason"] = Status.SKIPPED, outcomes.FILTERED
    elif not (ended.error or ended.interrupted):
        status = Status.WARNING if ended.warned else Status.SUCCESS
    elif cause is Cause.CANCELLED:
        status = Status.CANCELLED
    elif cause and cause.is_ours:
        return None
    else:
        more["error"] = cause.value if cause else ended.error or "was interrupted by a signal"
        if (retry := terms.retry(trigger)) and not ended.permanent:
            now, before = ended.finished_at, before or Failure(seq, 0)
            since = min(before.since or now, now)
            next_try = partial(retries.next_try, retry, before.retries, since, now)
            more["retry_at"] = next_try(chance, ended.least_wait)
            if not more["retry_at"] and next_try(chance):
                more["error"] += "; that wait would end after the retry's `for`"
        on_error = "retry" if more.get("retry_at") else terms.on_error(trigger)
        status = Status.ERROR if on_error in (None, "park") else Status.QUEUED
        more |= {"parked": on_error == "park", "held": on_error == "hold"}
    return outcomes.of(seq, trigger, status, ended.started_at, ended.finished_at, **more)


def of_member(member: Waiting, first: Outcome, *, left_out: bool) -> Outcome:
    """Returns a batch's outcome for one of its triggers. `left_out` is by `when`."""
    seq, trigger = member
    times = (first.started_at, first.finished_at)
    # The first member tells the cycle's error, whatever `when` has come to say of it.
    if left_out and first.status.final and not (first.error and seq == first.seq):
        return outcomes.of(
            seq, trigger, Status.SKIPPED, *times, reason=outcomes.FILTERED, batch=first.id
        )
    if seq == first.seq:
        return replace(first, batch=first.id)
    return outcomes.of(
        *(seq, trigger, first.status, *times),
        attempt=first.attempt,
        error=first.error and first.error[: outcomes.MEMBERS_ERROR],
        reason=first.reason,
        retry_at=first.retry_at,
        parked=first.parked,
        held=first.held,
        batch=first.id,
    )


def of_batch(failure: Failure, before: Failure | None, strand: Strand) -> Failure:
    """Adds what gives a batch's next attempt the same members and the same journal."""
    if not ((batch := strand.batch) and (rule := strand.run.terms.definition.batch)):
        return replace(failure, last=0)
    origin = (before and before.origin) or batch[0].seq
    last, inherited = batch[-1].seq, strand.inherited
    return replace(failure, last=last, origin=origin, size=rule.size, inherited=inherited)


def parked_batch(strand: Strand, left_out: set[int]) -> ParkedBatch:
    """Call it before the first member is final, as the key then forgets its failure."""
    key, seq, first = strand.taken[0]
    count = len(strand.batch) - len(left_out - {0})
    return ParkedBatch(first.trigger_id, count, [*strand.inherited, key.journal_of(seq)])


def failure(before: Failure | None, failed: Outcome, revision: int) -> Failure:
    """Returns what to remember of a trigger that goes back into its queue."""
    if not failed.retry_at:
        return Failure(failed.seq, failed.attempt, activation=revision, held=failed.held)
    before = before or Failure(failed.seq, 0)
    # A first failure in the future was timed by a wrong clock.
    since = min(before.since or failed.finished_at, failed.finished_at)
    return Failure(failed.seq, failed.attempt, failed.retry_at, before.retries + 1, since, revision)


def cut_off(key: Key) -> Failure:
    """A journal is looked for only if its trigger has a failure, so this makes sure of one."""
    return key.failure or Failure(key.first, 0)


def crashed(key: Key, cause: Cause) -> Failure:
    before = cut_off(key)
    deaths = before.deaths + (cause is Cause.RUNNER_DIED)
    return replace(before, crashes=before.crashes + 1, deaths=deaths)


def manner(key: Key, terms: Terms) -> Manner:
    """After one crash cycles just run again. Each further one leaves an eighth of the company."""
    queue, before = key.window.queue, key.failure
    if before is None or before.crashes < 2:
        return Manner(queue, terms.shared)
    alone = before.deaths >= ALONE_AFTER
    company = 1 if alone else max(terms.limit >> 3 * (before.crashes - 1), 1)
    return Manner(queue, terms.shared, company, alone)
