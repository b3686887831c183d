"""Checks schedules, and that the flows keep within what the plan allows."""

from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise

from msgspec.structs import replace

from tidegate.basics import units
from tidegate.basics.errors import Fault, Invalid
from tidegate.project import overrides
from tidegate.project.checks.names import Faults, check_known
from tidegate.project.definitions import Flow, Plan, Project, Schedule
from tidegate.project.schedules.timetable import Timetable

PRESETS = ("15m", "30m", "60m", "2h", "3h", "4h", "6h", "8h", "12h", "24h", "7d")
_SAMPLE_FROM = datetime(2001, 1, 1, tzinfo=UTC)
_SAMPLE = 3000
_NEVER = "skip_hours and skip_days leave no time at which it would run"


def timetable(path: str, schedule: Schedule, zone: str, anchor: datetime) -> Timetable:
    """Builds a timetable, or raises Invalid with the path of the key that is wrong."""
    try:
        table = Timetable(schedule, zone, anchor)
    except Invalid as error:
        faults = (Fault(f"{path}.{f.path}".strip("."), f.message) for f in error.faults)
        raise Invalid(faults) from None
    if any(table.skips) and table.next(max(anchor, table.first or anchor)) is None:
        raise Invalid([Fault(path, _NEVER)])
    return table


def check_schedule(path: str, flow: Flow, project: Project) -> Faults:
    if flow.schedule is None:
        return
    try:
        # An interval without `next_run` counts from when it is applied.
        timetable(f"{path}.schedule", flow.schedule, project.timezone, datetime.now(UTC))
    except Invalid as error:
        yield from error.faults
        return
    for name, slot in () if flow.source else overrides.slots(project.variables, flow).items():
        if slot.needed:
            yield Fault(f"{path}.schedule", f'no tick can give the required "{name}" a value')
    if plan := project.plan_for(flow):
        yield from _allowed(f"{path}.schedule", flow.schedule, plan)


def _allowed(path: str, schedule: Schedule, plan: Plan) -> Faults:
    preset = schedule.every and units.seconds(schedule.every) in map(units.seconds, PRESETS)
    if not (plan.advanced_schedules or preset):
        yield Fault(path, f"the plan allows only every = {', '.join(PRESETS)}")
    elif plan.min_interval and _closer_than(schedule, units.seconds(plan.min_interval)):
        yield Fault(path, f"runs more often than the plan's min_interval of {plan.min_interval}")


def _closer_than(schedule: Schedule, seconds: float) -> bool:
    # The schedule is sampled in UTC, so that an hour lost to a clock change does not count.
    table = Timetable(replace(schedule, timezone=None, next_run=None), "UTC", _SAMPLE_FROM)
    least = timedelta(seconds=seconds)
    if table.interval:
        return table.interval < least
    minutes = sorted({minute for line in table.lines for minute in line.minutes})
    if all(60 * (b - a) >= seconds for a, b in pairwise([*minutes, minutes[0] + 1440])):
        return False
    sample = table.between(_SAMPLE_FROM, _SAMPLE_FROM.replace(year=2030))
    return any(b - a < least for a, b in pairwise(islice(sample, _SAMPLE)))


def check_plan(project: Project) -> Faults:
    if project.plan is not None:
        yield from check_known("plan", "plan", project.plan, project.plans)
    if (plan := project.plan_for()) is None:
        return
    plus = [name for name, flow in project.flows.items() if flow.plus]
    for name in plus[plan.flow_plus :]:
        yield Fault(f"flows.{name}.plus", f"the plan allows it for {plan.flow_plus} of the flows")
    for name, flow in project.flows.items():
        if flow.url_trigger and flow.url_trigger.mode != "off" and not plan.url_triggers:
            yield Fault(f"flows.{name}.url_trigger", "the plan has no URL triggers")
        if flow.plus and any(step.flow for step in flow.steps):
            yield Fault(f"flows.{name}.steps", "a flow with plus = true cannot have a flow step")
        capped = not (flow.plus or plan.metered) and plan.max_runtime
        if capped and project.max_runtime(flow) > units.seconds(capped):
            yield Fault(f"flows.{name}.max_runtime", f"the plan allows at most {capped}")
