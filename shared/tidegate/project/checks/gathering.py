"""Checks a flow's `debounce` and `batch`."""

from tidegate.basics import units
from tidegate.basics.errors import Fault
from tidegate.project.checks.names import Faults
from tidegate.project.definitions import Emit, Flow, Project, longest_wait


def check_gathering(path: str, flow: Flow, project: Project) -> Faults:
    if (gathering := flow.gathering) is None:
        return
    here = f"{path}.{'batch' if flow.batch else 'debounce'}"
    if flow.batch and flow.debounce:
        yield Fault(f"{path}.debounce", "cannot go with `batch`, which has a `quiet` of its own")
    if flow.source is None:
        yield Fault(here, "needs a `webhook` or a `topic`, since only their deliveries wait")
    elif (webhook := project.sources.get(flow.source)) and webhook.reply == "flow":
        yield Fault(here, 'cannot go with a webhook whose senders wait for reply = "flow"')
    if gathering.quiet and units.seconds(gathering.quiet) > longest_wait(gathering):
        yield Fault(f"{here}.quiet", "is longer than `max_wait`, so it would never be reached")
    for index, step in enumerate(flow.steps if flow.batch else ()):
        if step.is_pause:
            why = "a batch cannot pause; emit an event for each trigger, and pause in its flow"
            yield Fault(f"{path}.steps[{index}]", why)
        if step.emit and step.emit == Emit(step.emit.topic, id=step.emit.id):
            why = 'would hold only the newest trigger of the batch; "${triggers.json}" has them all'
            yield Fault(f"{path}.steps[{index}].emit.body", why)
