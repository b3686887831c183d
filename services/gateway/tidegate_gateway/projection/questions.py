"""Words the question to ask when a replay or a discard could do more than the operator means."""

from tidegate.basics.statuses import SUCCEEDED, Status
from tidegate.replies import TriggerRun, TriggerStatus


def before_discard(trigger_id: str, taken: list[TriggerRun]) -> str | None:
    """Asks only if the trigger's flows differ or one has failed, as just one may be meant."""
    alike = len({run.stopped for run in taken}) == 1 and not any(run.last_error for run in taken)
    if len(taken) < 2 or alike:
        return None
    return f"{trigger_id} would be dropped for several flows: {_standings(taken)}"


def before_replay(
    trigger: TriggerStatus, flows: list[str], earlier: TriggerStatus | None, named: bool
) -> str | None:
    """`flows` would get the replay, and `named` says whether the operator chose them."""
    again = f"it would run again in {_standings([r for r in trigger.runs if r.flow in flows])}"
    if earlier:
        fate = _standings(earlier.runs) or earlier.status
        return f"{trigger.id} was already replayed as {earlier.id} for {fate}; {again}"
    done = [run.flow for run in trigger.runs if run.status in SUCCEEDED]
    if not named and len(done) < len(trigger.runs) and set(done) & set(flows):
        return f"{trigger.id} has fared differently in {_standings(trigger.runs)}; {again}"
    return None


def _standings(runs: list[TriggerRun]) -> str:
    return ", ".join(f"{run.flow} ({_standing(run)})" for run in runs)


def _standing(run: TriggerRun) -> str:
    if run.parked:
        return "parked"
    if run.status is not Status.QUEUED:
        return run.status
    if run.held or run.behind:
        return "held" if run.held else "waiting"
    if run.last_error:
        return "stopped by it" if run.stopped else "to be retried"
    return "inactive" if run.stopped else "waiting"
