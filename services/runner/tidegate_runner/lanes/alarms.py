"""Starts the `on_failure` flow for each failure that a lane has noted."""

import msgspec
from msgspec.structs import replace

from tidegate.model.events import Alarm
from tidegate.model.subjects import Lane
from tidegate.store.errors import NotDone
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.objects import Objects
from tidegate.store.troubles import Holdup, Trouble
from tidegate_runner.lanes.child_flows import new_trigger, store_once


class Alarms:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog
        self._holdups: dict[Lane, Holdup] = {}

    async def start(self, lane: Lane, alarms: list[Alarm]) -> list[Alarm]:
        """Returns those that are done with. One that a full store refuses stays pending."""
        catalog, done = self._catalog.current, list[Alarm]()
        failed = catalog.flow_of(lane)
        flow = catalog.flows.get(failed.definition.on_failure or "") if failed else None
        try:
            for alarm in alarms:
                if flow:
                    body = {
                        "flow": lane.flow,
                        "triggerId": alarm.trigger_id,
                        "error": alarm.error,
                        "deactivated": alarm.deactivated,
                    }
                    event = new_trigger("alarm", flow, "application/json", catalog.revision)
                    event = replace(event, depth=alarm.depth, caused_by=alarm.trigger_id)
                    event = await Objects(self._log).attach(event, msgspec.json.encode(body))
                    await store_once(self._log, flow, event, alarm.id)
                done.append(alarm)
        except NotDone as error:
            trouble = Trouble(f'cannot start on_failure of the flow "{lane.flow}"', str(error))
            self._holdups.setdefault(lane, Holdup()).set(trouble)
        else:
            self._holdups.pop(lane, Holdup()).set(None)
        return done
