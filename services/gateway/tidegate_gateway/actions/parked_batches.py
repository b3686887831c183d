"""Finds the parked batches that a replay takes whole, and asks about those that it splits."""

from typing import NamedTuple

from tidegate.model.catalog import Catalog
from tidegate.store import journals, parking
from tidegate.store.log import Log
from tidegate_gateway.projection.selection import Chosen


class Unit(NamedTuple):
    """Holds triggers that must be replayed in one request. Outside batches that is just one."""

    members: list[Chosen]
    # These batches go on from their journals. Each has its flow's id, and its members in order.
    whole: list[tuple[str, list[Chosen]]]


async def sort_out(
    log: Log, catalog: Catalog, chosen: list[Chosen], *, from_start: bool
) -> tuple[list[Unit], list[str]]:
    """Returns the units, oldest first, and a question for each journal that would go unused."""
    batches: dict[tuple[str, str], list[Chosen]] = {}
    for one in () if from_start else chosen:
        for batch in one.batches:
            batches.setdefault(batch, []).append(one)
    units, questions = {one.id: Unit([one], []) for one in chosen}, []
    for (flow_id, first), members in batches.items():
        found = await parking.parked_copy(log, flow_id, members[0].id)
        flow = catalog.flows_by_id.get(flow_id)
        if not (found and flow and (parked := found[1].batch)):
            continue
        trigger, rule = found[1].trigger, flow.definition.batch
        if trigger.past and trigger.past.is_its_own:
            continue
        if len(members) < parked.count:
            why = f"only {len(members):,} of them would be replayed"
        elif not (rule and rule.size >= parked.count and flow.definition.source == trigger.webhook):
            why = "the flow no longer takes them in one"
        else:
            _join(units, members).whole.append((flow_id, members))
            continue
        if any((await journals.load(log, flow_id, *parked.journals)).values()):
            questions.append(
                f'Flow "{flow.name}" has partly done the batch of {parked.count:,} triggers that '
                f"begins with {first}, and {why}; they would start from the first step"
            )
    return list({id(unit): unit for unit in units.values()}.values()), questions


def _join(units: dict[str, Unit], members: list[Chosen]) -> Unit:
    """Two flows may have batches that overlap, and those then make one unit."""
    unit = units[members[0].id]
    for member in members:
        if (other := units[member.id]) is not unit:
            unit.members.extend(other.members)
            unit.whole.extend(other.whole)
            units.update((one.id, unit) for one in other.members)
    unit.members.sort(key=lambda one: one.seqs)
    unit.whole.sort(key=lambda batch: batch[1][0].seqs)
    return unit
