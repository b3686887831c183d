"""Makes the copy with which a trigger leaves its queue for a pause."""

from msgspec.structs import replace

from tidegate.model.events import Awaited, Outcome, Past, TriggerPaused
from tidegate.steps.pause_step import PauseWanted
from tidegate_runner.engine.key import Taken
from tidegate_runner.engine.runs import Run
from tidegate_runner.protocol import paused_object


def paused(run: Run, taken: Taken, outcome: Outcome, wanted: PauseWanted) -> TriggerPaused:
    (_, seq, trigger), flow = taken, run.terms.flow
    first = trigger.past or Past(trigger.trigger_id, seq)
    copy = replace(
        trigger.as_received(),
        past=Past(first.trigger_id, first.seq, wanted.journal, wanted.pause.step),
        object=paused_object(trigger, flow.id, seq),
        only_for=[flow.id],
        # Its sender has been answered, and its run has moved the last run time.
        reply_to=None,
        sets_last_runtime=False,
    )
    webhook = run.terms.catalog.webhooks.get(wanted.pause.webhook or "")
    awaited = Awaited(webhook.id, wanted.key, first.seq, wanted.since) if webhook else None
    return TriggerPaused(flow.name, flow.id, run.manner.queue, outcome, copy, awaited)
