"""Decides what an apply or an edit changes. `store.apply` reads the queues' state for it."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec.structs import replace

from tidegate.basics.errors import Fault, Invalid
from tidegate.basics.ids import short_id
from tidegate.model import subjects
from tidegate.model.affected import QueueState, leaving, reordered
from tidegate.model.catalog import Catalog, own_queues
from tidegate.model.events import AppliedFlow, AppliedWebhook, DefinitionsChanged, Discard, Places
from tidegate.model.objections import harms, pause_is_used, under_way
from tidegate.project import checks, flat_table
from tidegate.project.definitions import Project, Record
from tidegate.project.flat_table import same


class NeedsConsent(Exception):
    """The change is valid, but would overwrite or drop something."""


class Change(Record, frozen=True):
    key: str
    action: Literal["added", "changed", "removed"]
    fields: list[str] = []


def compare(before: Project, after: Project) -> list[Change]:
    old, new = flat_table.of(before), flat_table.of(after)
    changes = [Change(key, "removed") for key in old if key not in new]
    for key, item in new.items():
        if key not in old:
            changes.append(Change(key, "added"))
        elif not same(item, old[key]):
            fields = getattr(item, "__struct_fields__", ())
            differing = [f for f in fields if not same(getattr(item, f), getattr(old[key], f))]
            changes.append(Change(key, "changed", differing))
    return changes


def decide(
    catalog: Catalog,
    wanted: Project,
    state: QueueState,
    now: datetime,
    *,
    force: bool,
    discard_waiting: bool,
    objections: Sequence[str] = (),
) -> DefinitionsChanged:
    """Returns the event to store. `objections` raise NeedsConsent unless `force` is set."""
    checks.check(wanted)
    gone = {flow.name for flow in leaving(catalog, wanted)}
    webhooks = _webhooks(catalog, wanted, state, gone, now)
    shuffled = {webhook.name for webhook in reordered(catalog, wanted)}
    # In one lane a new key misplaces nothing. It only loses the order between old and new triggers.
    rekeyed = {n for n in shuffled if catalog.webhooks[n].lanes == wanted.sources[n].lanes == 1}
    kept = rekeyed if force and not discard_waiting else set()
    emptied = (shuffled - kept) | (catalog.webhooks.keys() - wanted.sources.keys())
    staying = (w for name, w in catalog.webhooks.items() if name not in emptied)
    vacated = {w.name for w in staying if _waits_for_a_successor(catalog, wanted, w, gone)}
    discards = [*_discards(catalog, wanted, state, gone, emptied, vacated), *state.woken]
    stranded = [_owner(catalog, d) for d in discards if (d.flow, d.queue) in state.waiting]
    if discard_waiting:
        discards += (discard for one in state.partly_done for discard in one.woken)
    handing_on = {
        flow.name for name in vacated for flow in catalog.attached(catalog.webhooks[name])
    }
    # A successor would run such a cycle's trigger again, whatever else is dropped.
    running = handing_on.intersection(state.running) if discard_waiting else state.running
    reasons = [] if force else list(objections)
    if stranded and not discard_waiting:
        reasons.append(
            f"triggers still wait for {', '.join(dict.fromkeys(stranded))}; let them finish, or "
            "drop them with --discard-waiting"
        )
        if shuffled:
            reasons[-1] += ". A new `key` or `lanes` cannot keep their order"
            reasons[-1] += "; with --force, new triggers may pass them" if rekeyed else ""
    elif running and not force:
        reasons.append(
            f'flow "{min(running)}" is in a cycle, which this change would run twice '
            "or out of order; deactivate it and let the cycle end, or pass --force"
        )
    reasons += () if force else harms(wanted, state, handing_on)
    reasons += () if force or discard_waiting else under_way(catalog, wanted, state)
    reasons += (pause_is_used(*one) for one in state.paused.items() if not discard_waiting)
    if reasons:
        raise NeedsConsent(". Also, ".join(reasons))
    ids = _url_ids(catalog, wanted)
    flows = {}
    for name in wanted.flows:
        flow = replace(_flow(catalog, name, wanted, webhooks, state, gone), url_id=ids.get(name))
        flows[name] = _with_schedule_times(catalog, flow, wanted.timezone, now)
    return DefinitionsChanged(
        by="api",
        general=wanted.general if wanted.general != catalog.general else None,
        variables=_difference(catalog.variables, wanted.variables),
        webhooks=_difference(catalog.webhooks, webhooks),
        flows=_difference(catalog.flows, flows),
        last_runtimes={n: at for n, at in state.last_runtimes.items() if n not in flows},
        discards=[d for d in discards if d.until is None or d.until > d.after],
    )


def _difference(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    removed = dict.fromkeys(before.keys() - after.keys())
    changed = {name: item for name, item in after.items() if not same(before.get(name), item)}
    return removed | changed


def _keeps_a_flow(catalog: Catalog, webhook: AppliedWebhook, gone: set[str]) -> bool:
    """Pauses that wait for a webhook count as a flow that has taken all of its deliveries."""
    flows = catalog.attached(webhook)
    return (
        any(flow.name not in gone for flow in flows) if flows else webhook.name in catalog.retained
    )


def _places_left(catalog: Catalog, webhook: AppliedWebhook, state: QueueState) -> Places:
    """Returns where a webhook's next flow will start, once all its present flows have left."""
    flows = catalog.attached(webhook)
    places = [_places_after(state, flow.name) for flow in flows] or [webhook.places]
    return {q: min(p.get(q, 0) for p in places) for q in catalog.webhook_queues(webhook)}


def _places_after(state: QueueState, flow: str) -> Places:
    """A place cannot say which keys wait, so a successor starts past all that is finished."""
    return state.places[flow] | state.ahead.get(flow, {})


def _webhooks(
    catalog: Catalog, wanted: Project, state: QueueState, gone: set[str], now: datetime
) -> dict[str, AppliedWebhook]:
    webhooks, fed = {}, {flow.source for flow in wanted.flows.values()} | wanted.retained
    paths = _paths(catalog, wanted)
    for name, definition in wanted.sources.items():
        old, path = catalog.webhooks.get(name), paths.get(name, "")
        old = old or AppliedWebhook(short_id(), name, path, definition)
        webhooks[name] = replace(
            old,
            path=path,
            definition=definition,
            is_topic=name in wanted.topics,
            unattached_at=None if name in fed else old.unattached_at or now,
            lanes=max(old.lanes, definition.lanes),
        )
        if catalog.attached(old) and not _keeps_a_flow(catalog, old, gone):
            webhooks[name] = replace(webhooks[name], places=_places_left(catalog, old, state))
        elif name in catalog.retained and name not in fed and not catalog.attached(old):
            ends = dict.fromkeys(catalog.webhook_queues(old), state.end)
            webhooks[name] = replace(webhooks[name], places=ends)
    return webhooks


def _flow(
    catalog: Catalog,
    name: str,
    wanted: Project,
    webhooks: Mapping[str, AppliedWebhook],
    state: QueueState,
    gone: set[str],
) -> AppliedFlow:
    old, definition = catalog.flows.get(name), wanted.flows[name]
    if old and name not in gone:
        return replace(old, definition=definition)
    places: Places = {}
    if webhook := webhooks.get(definition.source or ""):
        # A flow that joins others starts from now. A webhook's only flow gets what has waited.
        shared = _keeps_a_flow(catalog, webhook, gone)
        queues = catalog.webhook_queues(webhook)
        places = dict.fromkeys(queues, state.end) if shared else webhook.places
    return AppliedFlow(old.id if old else short_id(), name, definition, places)


def _with_schedule_times(
    catalog: Catalog, flow: AppliedFlow, zone: str, now: datetime
) -> AppliedFlow:
    """Sets the anchor and when ticks start to count. Saving a flow unchanged moves neither."""
    old, new = catalog.flows.get(flow.name), flow.definition.schedule
    if new is None:
        return replace(flow, anchor=None, scheduled_at=None)
    was = old.definition.schedule if old else None
    if old is None or was is None or (was.every, was.next_run) != (new.every, new.next_run):
        return replace(flow, anchor=now.replace(microsecond=0), scheduled_at=now)
    kept = replace(was, missed=new.missed) == new and (new.timezone or zone == catalog.timezone)
    return replace(flow, anchor=old.anchor, scheduled_at=old.scheduled_at if kept else now)


def _paths(catalog: Catalog, wanted: Project) -> dict[str, str]:
    chosen = {name: webhook.path for name, webhook in wanted.webhooks.items()}
    in_force = {name: webhook.path for name, webhook in catalog.webhooks.items()}
    clash = "a chosen path is another webhook's generated path"
    return _addresses(catalog, "webhooks", chosen, in_force, clash)


def _url_ids(catalog: Catalog, wanted: Project) -> dict[str, str]:
    chosen = {name: flow.url_trigger.id for name, flow in wanted.flows.items() if flow.url_trigger}
    in_force = {name: flow.url_id for name, flow in catalog.flows.items()}
    clash = "a chosen id is another URL trigger's generated id"
    return _addresses(catalog, "flows", chosen, in_force, clash)


def _addresses(
    catalog: Catalog,
    table: str,
    chosen: Mapping[str, str | None],
    in_force: Mapping[str, str | None],
    clash: str,
) -> dict[str, str]:
    """Returns each name's address: the chosen one, else the one once generated, else a new one."""
    addresses, taken = {}, set(filter(None, chosen.values()))
    for name, address in chosen.items():
        known = None if address else catalog.generated.get(f"{table}.{name}")
        if known in taken:
            if known == in_force.get(name):
                raise Invalid([Fault(table, clash)])
            # Another name chose this address while this one was removed, and has its senders now.
            known = None
        addresses[name] = address or known or secrets.token_hex(20)
    return addresses


def _discards(
    catalog: Catalog,
    wanted: Project,
    state: QueueState,
    gone: set[str],
    emptied: set[str],
    vacated: set[str],
) -> list[Discard]:
    """Lists what no flow will take. A `vacated` webhook keeps its triggers for its next flow."""
    discards = []
    for webhook in catalog.webhooks.values():
        if webhook.name in vacated:
            discards += _passed(catalog, webhook, state)
            continue
        whole = webhook.name in emptied
        until = state.end if webhook.name in wanted.sources else None
        flows = [flow for flow in catalog.attached(webhook) if whole or flow.name in gone]
        for queue in catalog.webhook_queues(webhook):
            starts = [(flow, state.places[flow.name].get(queue, 0)) for flow in flows]
            discards += [Discard(queue, at, until, flow.name, flow.id) for flow, at in starts]
            if whole and (flows or catalog.is_unattached(webhook)):
                least = min((at for _, at in starts), default=webhook.places.get(queue, 0))
                discards.append(Discard(queue, least, until))
    for flow in catalog.flows.values():
        if flow.name not in wanted.flows:
            for queue in (*own_queues(flow), subjects.delayed(flow.id), subjects.parked(flow.id)):
                after = state.places[flow.name].get(queue, 0)
                discards.append(Discard(queue, after, None, flow.name, flow.id))
    return discards


def _waits_for_a_successor(
    catalog: Catalog, wanted: Project, webhook: AppliedWebhook, gone: set[str]
) -> bool:
    """Tells whether the triggers that the webhook's flows leave are kept for its next flow."""
    if _keeps_a_flow(catalog, webhook, gone):
        return False
    fed = (flow.source for flow in wanted.flows.values())
    return (
        not catalog.attached(webhook) or webhook.name not in wanted.retained or webhook.name in fed
    )


def _passed(catalog: Catalog, webhook: AppliedWebhook, state: QueueState) -> list[Discard]:
    """Lists what waits for a webhook's last flows before the place where its next one starts."""
    discards = []
    for queue, until in _places_left(catalog, webhook, state).items():
        starts = [(f, state.places[f.name].get(queue, 0)) for f in catalog.attached(webhook)]
        behind = [
            Discard(queue, at, until, flow.name, flow.id) for flow, at in starts if at < until
        ]
        if behind:
            discards += [*behind, Discard(queue, min(one.after for one in behind), until)]
    return discards


def _owner(catalog: Catalog, discard: Discard) -> str:
    if discard.flow:
        return f'flow "{discard.flow}"'
    webhook = catalog.webhooks_by_id[subjects.queue_owner(discard.queue)]
    return f'{"topic" if webhook.is_topic else "webhook"} "{webhook.name}"'
