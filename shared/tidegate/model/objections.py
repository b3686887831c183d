"""Words what a change to the definitions would lose or repeat, so that the operator is asked."""

from collections.abc import Iterator

from tidegate.model.affected import QueueState, WaitedIn, only_awaited
from tidegate.model.catalog import Catalog
from tidegate.project.definitions import Project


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


def harms(wanted: Project, state: QueueState, handing_on: set[str]) -> Iterator[str]:
    """Says what the change would lose or repeat, even if what it strands is dropped."""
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
    for name in sorted(handing_on.intersection(state.with_journals)):
        yield (
            f'flow "{name}" has failed triggers that are partly done, and the next flow would do '
            "those steps again; retry or discard them first, or pass --force"
        )
    for name, steps, _, _ in state.partly_done:
        if step := min(steps, default=None):
            yield (
                f'flow "{name}" has partly done triggers that may repeat or leave out the step '
                f'"{step}", which this change renames or moves; keep name = "{step}" on that step '
                "and keep its place, let them finish, or pass --force"
            )


def under_way(catalog: Catalog, wanted: Project, state: QueueState) -> Iterator[str]:
    """Says what is on its way to something that the change takes away. Either flag consents."""
    for name, _, pauses, _ in state.partly_done:
        if pause := min(pauses, default=None):
            yield (
                f'flow "{name}" has triggers that are under way to or from the pause "{pause}", '
                "which this change removes, and they would run every step that they have not done; "
                "let them finish, drop those in its queue with --discard-waiting, or pass --force"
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


def pause_is_used(place: WaitedIn, count: int) -> str:
    where, keep = f'for a delivery to "{place.owner}"', "it until they have woken"
    if place.step:
        where = f'in the step "{place.step}" of flow "{place.owner}"'
        keep = f'a pause with name = "{place.step}" for them'
    return (
        f"triggers ({count:,}) are paused {where}, which this change removes; keep {keep}, or "
        "drop them with --discard-waiting"
    )
