"""Works out until when a `sleep` or `wait_for` step pauses its trigger, and for which delivery."""

from datetime import datetime, timedelta

from msgspec import Struct

from tidegate.basics import units, wall_clock
from tidegate.context import Context
from tidegate.model import keys
from tidegate.model.events import Journal, Pause
from tidegate.project import selectors, wake_times
from tidegate.project.definitions import listed
from tidegate.steps.errors import BadInput
from tidegate.steps.outline import OutlinedStep
from tidegate.steps.scope import Scope


class PauseWanted(Struct, array_like=True):
    pause: Pause
    # This is the hash of the key to wait for. Deliveries count from `since` as well.
    key: str = ""
    since: datetime | None = None
    journal: Journal = {}


def wanted(known: OutlinedStep, context: Context, scope: Scope, zone: str) -> PauseWanted:
    wait_for = known.step.wait_for
    time = scope.fill(wait_for.timeout if wait_for else known.step.sleep or "")
    try:
        until = wake_times.parse(time, wall_clock.now(), zone)
    except ValueError as error:
        raise BadInput(str(error)) from None
    if wait_for is None:
        return PauseWanted(Pause(known.identity, until))
    for part in (parts := listed(wait_for.key)):
        if isinstance(scope.fill_json(part), dict | list):
            raise BadInput(f"the key {part} is a table or list, and must be text or a number")
    if not (key := selectors.joined([scope.fill(part) for part in parts])):
        raise BadInput(f"the key {wait_for.key} is empty, so no delivery could match it")
    context.log(f'Waiting for a delivery to "{wait_for.source}" whose key is {key[:200]}')
    trigger, since = context.trigger, None
    # A delayed trigger was stored before it got the sequence that it has now.
    if wait_for.lookback or trigger.due_at:
        back = units.seconds(wait_for.lookback) if wait_for.lookback else 0
        since = trigger.received_at - timedelta(seconds=back)
    return PauseWanted(Pause(known.identity, until, wait_for.source), keys.of_value(key), since)
