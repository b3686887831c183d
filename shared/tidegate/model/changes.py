"""Decides what an apply or an edit changes. `store.apply` reads the queues' state for it."""

import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from tidegate.basics.errors import Fault, Invalid
from tidegate.basics.ids import short_id
from tidegate.model import subjects
from tidegate.model.catalog import Catalog, own_queues
from tidegate.model.events import AppliedFlow, AppliedWebhook, DefinitionsChanged, Discard, Places
from tidegate.model.step_changes import StepChanges
from tidegate.project import checks, flat_table
from tidegate.project.definitions import Project, Record
from tidegate.project.flat_table import same


class NeedsConsent(Exception):
    """The change is valid, but would overwrite or drop something."""


class Change(Record, frozen=True):
    key: str
    action: Literal["added", "changed", "removed"]
    fields: list[str] = []


class WaitedIn(NamedTuple):
    """Stands for one pause of a flow, or for all pauses that wait for one webhook."""

    owner: str
    owner_id: str
    step: str | None = None


class PartlyDone(NamedTuple):
    """Says what a change to a flow's steps does to the triggers that have done some of them."""

    flow: str
    # They may repeat these steps, or leave them out.
    steps: set[str]
    # They would go on after these pauses, which are removed. Those in a queue can be dropped.
    pauses: set[str]
    woken: list[Discard]


class QueueState(NamedTuple):
    """Describes the queues that a change detaches flows from."""

    # This is the last sequence of the trigger stream.
    end: int
    # Each pair names a flow, or None for no flow, and a queue in which triggers wait for it.
    waiting: Collection[tuple[str | None, str]]
    # Each flow that the change affects has its places here, by its name.
    places: Mapping[str, Places]
    # These affected flows are in a cycle for one of a webhook's triggers.
    running: Collection[str] = ()
    # An affected flow is listed here if one of its runs has set the last run time.
    last_runtimes: Mapping[str, datetime] = MappingProxyType({})
    # A flow that has gone past triggers which still wait has the last one that it finished here.
    ahead: Mapping[str, Places] = MappingProxyType({})
    # This many triggers are paused in each of these, which the change removes.
    paused: Mapping[WaitedIn, int] = MappingProxyType({})
    # These triggers have been woken for a flow that leaves, and are of no use to its successor.
    woken: Sequence[Discard] = ()
    # These flows have saved a `ctx.state`, and the change removes them or gives them a new key.
    with_state: Sequence[str] = ()
    # These flows leave failed triggers with a journal, which no other flow can use.
    with_journals: Collection[str] = ()
    # The change removes these topics, for which committed events are still on their way.
    awaiting_events: Collection[str] = ()
    # Each pair names a topic that the change removes, and a flow in a cycle that may emit to it.
    emitting: Collection[tuple[str, str]] = ()
    partly_done: Sequence[PartlyDone] = ()


def foreign(catalog: Catalog, file: Project, wanted: Project) -> list[str]:
    """Returns an objection if the file is probably empty by mistake, or another project's."""
    if catalog.flows.keys() & file.flows or catalog.webhooks.keys() & file.sources:
        return []
    flows = len(catalog.flows.keys() - wanted.flows)
    webhooks = len(catalog.webhooks.keys() - wanted.sources)
    objection = (
        "the file has none of the flows and webhooks in force, and would remove them "
        f"(flows: {flows}, webhooks: {webhooks}); if it is the right file, pass --force"
    )
    return [objection] if flows or webhooks else []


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


def leaving(catalog: Catalog, wanted: Project) -> list[AppliedFlow]:
    """Returns the flows that the change removes or takes off their webhook."""
    return [
        flow
        for name, flow in catalog.flows.items()
        if name not in wanted.flows or wanted.flows[name].source != flow.definition.source
    ]


def removed_pauses(catalog: Catalog, wanted: Project) -> list[WaitedIn]:
    gone_hooks = (w for name, w in catalog.webhooks.items() if name not in wanted.sources)
    removed = [WaitedIn(w.name, w.id) for w in gone_hooks if w.definition.key]
    for name, flow in catalog.flows.items():
        if (new := wanted.flows.get(name)) != flow.definition:
            gone = flow.definition.pauses - (new.pauses if new else set())
            removed += [WaitedIn(name, flow.id, pause) for pause in sorted(gone)]
    return removed


def changed_steps(catalog: Catalog, wanted: Project) -> list[tuple[AppliedFlow, StepChanges]]:
    """Returns the flows whose steps change in a way that can matter to a partly done trigger."""
    changed = (
        (flow, StepChanges(flow.definition, new))
        for name, flow in catalog.flows.items()
        if (new := wanted.flows.get(name)) and new.steps != flow.definition.steps
    )
    return [(flow, steps) for flow, steps in changed if steps.matter]


def reordered(catalog: Catalog, wanted: Project) -> list[AppliedWebhook]:
    """Returns the webhooks whose triggers the change shares out among lanes in another way."""
    kept = (w for name, w in catalog.webhooks.items() if name in wanted.sources)
    return [w for w in kept if w.definition.order != wanted.sources[w.name].order]


def with_a_new_key(catalog: Catalog, wanted: Project) -> set[str]:
    """Names the flows that stay, and whose deliveries get their key from other selectors."""
    names, sources = set(), wanted.sources
    for name in catalog.flows.keys() & wanted.flows.keys():
        old, new = (
            catalog.webhook_of(catalog.flows[name]),
            sources.get(wanted.flows[name].source or ""),
        )
        if old and new and old.definition.key_selectors != new.key_selectors:
            names.add(name)
    return names


def only_awaited(catalog: Catalog, wanted: Project) -> list[AppliedWebhook]:
    """Returns the webhooks that wait for a flow, and that the change leaves to pauses alone."""
    unfed = wanted.retained - {flow.source for flow in wanted.flows.values()}
    return [w for name, w in catalog.webhooks.items() if name in unfed and catalog.is_unattached(w)]


def emitters(catalog: Catalog, wanted: Project) -> Iterator[tuple[str, AppliedFlow]]:
    """Pairs each topic that is taken away from its flows with the flows that may emit to it."""
    for name in sorted(catalog.topics.keys() - wanted.topics.keys()):
        if catalog.attached(catalog.topics[name]) or name in catalog.awaited:
            for flow in catalog.flows.values():
                steps = flow.definition.steps
                if any(step.python or (step.emit and step.emit.topic == name) for step in steps):
                    yield name, flow


def _losses(catalog: Catalog, wanted: Project, state: QueueState) -> Iterator[str]:
    """Says what else the change would lose or repeat."""
    for name in state.with_state:
        fate = "is deleted with it and does not follow a new name"
        if name in wanted.flows:
            fate = (
                "stays under the values of its old `key`, where the new one may miss or mistake it"
            )
        yield (
            f'flow "{name}" has saved `ctx.state`, which {fate}; note what you need with '
            f"`tidegate state {name}`, then pass --force"
        )
    for name in sorted(state.with_journals):
        yield (
            f'flow "{name}" has failed triggers that are partly done, and the next flow would do '
            "those steps again; retry or discard them first, or pass --force"
        )
    for name, steps, pauses, _ in state.partly_done:
        if pause := min(pauses, default=None):
            yield (
                f'flow "{name}" has triggers that are under way to or from the pause "{pause}", '
                "which this change removes, and they would run every step that they have not done; "
                "let them finish, drop those in its queue with --discard-waiting, or pass --force"
            )
        if step := min(steps, default=None):
            yield (
                f'flow "{name}" has partly done triggers that may repeat or leave out the step '
                f'"{step}", which this change renames or moves; keep name = "{step}" on that step '
                "and keep its place, let them finish, or pass --force"
            )
    for name in sorted(state.awaiting_events):
        yield f'events are on their way to topic "{name}"; let them arrive, or pass --force'
    for name, flow in sorted(dict(sorted(state.emitting)).items()):
        yield (
            f'flow "{flow}" is in a cycle that may emit to topic "{name}", where no flow would '
            "take the event any more; let the cycle end, or pass --force"
        )
    for webhook in only_awaited(catalog, wanted):
        if any((None, queue) in state.waiting for queue in catalog.webhook_queues(webhook)):
            yield (
                f'deliveries to "{webhook.name}" wait for a flow, and none would ever run them '
                "once a `wait_for` names it; attach a flow as well, or pass --force"
            )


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
    discards = [*_discards(catalog, wanted, state, gone, shuffled - kept), *state.woken]
    stranded = [_owner(catalog, d) for d in discards if (d.flow, d.queue) in state.waiting]
    if discard_waiting:
        discards += (discard for one in state.partly_done for discard in one.woken)
    reasons = [] if force else list(objections)
    if stranded and not discard_waiting:
        reasons.append(
            f"triggers still wait for {', '.join(dict.fromkeys(stranded))}; let them finish, or "
            "drop them with --discard-waiting"
        )
        if shuffled:
            reasons[-1] += ". A new `key` or `lanes` cannot keep their order"
            reasons[-1] += "; with --force, new triggers may pass them" if rekeyed else ""
    elif state.running and not (force or discard_waiting):
        reasons.append(
            f'flow "{min(state.running)}" is in a cycle, which this change would run twice '
            "or out of order; deactivate it and let the cycle end, or pass --force"
        )
    reasons += () if force or discard_waiting else _losses(catalog, wanted, state)
    reasons += (_pause_is_used(*one) for one in state.paused.items() if not discard_waiting)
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


def rescheduled(catalog: Catalog, event: DefinitionsChanged) -> list[AppliedFlow]:
    """Returns the flows, as they were, whose schedule the event changes or takes away."""
    pairs = ((catalog.flows.get(name), new) for name, new in event.flows.items() if new)
    return [old for old, new in pairs if old and old.scheduled_at not in (None, new.scheduled_at)]


def _pause_is_used(place: WaitedIn, count: int) -> str:
    where, keep = f'for a delivery to "{place.owner}"', "it until they have woken"
    if place.step:
        where = f'in the step "{place.step}" of flow "{place.owner}"'
        keep = f'a pause with name = "{place.step}" for them'
    return (
        f"triggers ({count:,}) are paused {where}, which this change removes; keep {keep}, or "
        "drop them with --discard-waiting"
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
    catalog: Catalog, wanted: Project, state: QueueState, gone: set[str], shuffled: set[str]
) -> list[Discard]:
    """Lists what no flow will take. A webhook that only loses its last flow keeps its triggers."""
    discards = []
    for webhook in catalog.webhooks.values():
        removed = webhook.name not in wanted.sources
        whole, until = removed or webhook.name in shuffled, None if removed else state.end
        if not whole and _waits_for_a_successor(catalog, wanted, webhook, gone):
            discards += _passed(catalog, webhook, state)
            continue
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
