"""Says which flows, queues and triggers a change to the definitions affects."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import NamedTuple

from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, AppliedWebhook, DefinitionsChanged, Discard, Places
from tidegate.model.step_changes import StepChanges
from tidegate.project.definitions import Project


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


def rescheduled(catalog: Catalog, event: DefinitionsChanged) -> list[AppliedFlow]:
    """Returns the flows, as they were, whose schedule the event changes or takes away."""
    pairs = ((catalog.flows.get(name), new) for name, new in event.flows.items() if new)
    return [old for old, new in pairs if old and old.scheduled_at not in (None, new.scheduled_at)]
