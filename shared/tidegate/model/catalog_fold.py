"""Applies each event of the definitions stream to the catalog."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

from tidegate.model import events, keys, rotations
from tidegate.model.catalog import Catalog, Switch
from tidegate.model.events import AppliedFlow, DefinitionsChanged, Event, WebhookDeactivated
from tidegate.project import flat_table
from tidegate.project.definitions import Project

T = TypeVar("T")

# A request matters only until a runner has acted on it, and a flow holds no more keys than this.
_RETRIES_KEPT = keys.MAX_HELD


def evolve(catalog: Catalog, event: Event | None, revision: int) -> Catalog:
    changed = replace(catalog, revision=revision)
    match event:
        case events.DefinitionsChanged():
            return _remembering(_redefined(changed, event), event)
        case events.FlowActivated():
            before = catalog.switches.get(event.flow_id, Switch())
            on_since = event.activated_at if before.off_because else before.on_since
            switches = {**catalog.switches, event.flow_id: Switch(revision, None, on_since)}
            closed = _revived(catalog, filter(None, [catalog.flows.get(event.flow)]))
            reloads = {**catalog.reloads, event.flow_id: revision}
            changed = replace(changed, retries=_merged(catalog.retries, {event.flow_id: None}))
            return replace(changed, reloads=reloads, switches=switches, closed=closed)
        case events.RetryRequested():
            asked = {**catalog.retries.get(event.flow_id, {}), event.seq: revision}
            recent = dict(sorted(asked.items(), key=itemgetter(1))[-_RETRIES_KEPT:])
            return replace(changed, retries={**catalog.retries, event.flow_id: recent})
        case events.FlowDeactivated():
            before = catalog.switches.get(event.flow_id, Switch())
            off = before._replace(off_because=event.reason, off_since=event.deactivated_at)
            return replace(changed, switches={**catalog.switches, event.flow_id: off})
        case events.WebhookDeactivated():
            return replace(changed, closed={**catalog.closed, event.webhook_id: event})
        case events.WebhookDeleted():
            return replace(changed, webhooks=_merged(catalog.webhooks, {event.webhook: None}))
        case events.TriggersDiscarded():
            return replace(changed, discards=(*catalog.discards, *event.discards))
        case events.DiscardsForgotten():
            ends = {(d.queue, d.flow_id): d.range[1] for d in event.discards}
            left = (d for d in catalog.discards if d.range[1] > ends.get((d.queue, d.flow_id), 0))
            return replace(changed, discards=tuple(left))
    return changed


def _redefined(catalog: Catalog, event: DefinitionsChanged) -> Catalog:
    flows = [(catalog.flows.get(name), flow) for name, flow in event.flows.items() if flow]
    attached = [
        new for old, new in flows if not old or old.definition.source != new.definition.source
    ]
    if event.by == "file":
        catalog = replace(catalog, code_revision=catalog.revision, reloads={})
    else:
        # An edit may name a function that is newer than the code which the runners hold.
        renamed = (new.id for old, new in flows if _functions(new) - _functions(old))
        reloads = _merged(catalog.reloads, dict.fromkeys(renamed, catalog.revision))
        catalog = replace(catalog, reloads=reloads)
    # A webhook that a pause has just begun to wait for is opened again, as if a flow took from it.
    awaited = {name for _, new in flows for name in new.definition.awaited} - catalog.awaited
    used = {webhook.id: None for webhook in filter(None, map(catalog.webhooks.get, awaited))}
    gone = (name for name, new in event.webhooks.items() if not (new and new.is_topic))
    removed_topics = {name: catalog.topics[name] for name in gone if name in catalog.topics}
    return replace(
        catalog,
        removed_topics=_merged(catalog.removed_topics, removed_topics),
        general=event.general or catalog.general,
        variables=_merged(catalog.variables, event.variables),
        webhooks=_merged(catalog.webhooks, event.webhooks),
        flows=_merged(catalog.flows, event.flows),
        discards=(*catalog.discards, *event.discards),
        closed=_merged(_revived(catalog, attached), used),
    )


def _functions(flow: AppliedFlow | None) -> set[str]:
    return {step.python for step in flow.definition.steps if step.python} if flow else set()


def _remembering(catalog: Catalog, event: DefinitionsChanged) -> Catalog:
    """Notes what a later apply needs. The catalog has the event's definitions already."""
    webhooks = [webhook for webhook in event.webhooks.values() if webhook]
    flows = [flow for flow in event.flows.values() if flow]
    generated: dict[str, str | None] = {
        f"webhooks.{webhook.name}": webhook.path
        for webhook in webhooks
        if webhook.definition.path is None and not webhook.is_topic
    }
    for flow in flows:
        if flow.definition.url_trigger and flow.definition.url_trigger.id is None:
            generated[f"flows.{flow.name}"] = flow.url_id
    if event.filed:
        touched = catalog.project
        said = flat_table.of(touched) | flat_table.of(event.file or Project())
        changed = {key: said.get(key) if digest else None for key, digest in event.filed.items()}
        file = flat_table.project(flat_table.of(catalog.file) | changed)
    else:
        file = catalog.file
        touched = Project(
            webhooks={webhook.name: webhook.definition for webhook in webhooks},
            flows={flow.name: flow.definition for flow in flows},
        )
    return replace(
        catalog,
        file=file,
        generated=_merged(catalog.generated, generated),
        rotations=rotations.note(catalog.rotations, file, touched),
        last_runtimes=_merged(catalog.last_runtimes, event.last_runtimes),
    )


def _revived(catalog: Catalog, flows: Iterable[AppliedFlow]) -> Mapping[str, WebhookDeactivated]:
    """Returns the deactivated webhooks that remain once those of these flows are open again."""
    webhooks = filter(None, map(catalog.webhook_of, flows))
    return _merged(catalog.closed, {webhook.id: None for webhook in webhooks})


def _merged(table: Mapping[str, T], changes: Mapping[str, T | None]) -> Mapping[str, T]:
    if not changes:
        return table
    return {key: value for key, value in {**table, **changes}.items() if value is not None}
