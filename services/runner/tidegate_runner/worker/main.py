"""Runs a worker's main loop, which takes one run at a time from the runner."""

import faulthandler
import sys
import time
from datetime import UTC, datetime

from tidegate.model.events import TriggerEvent
from tidegate.steps import filters
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.steps.kinds import Kinds
from tidegate_runner.protocol import (
    Ended,
    Halt,
    Job,
    Payload,
    PayloadWanted,
    PermitGiven,
    PermitWanted,
    Ready,
    Recorded,
    Responded,
)
from tidegate_runner.worker import interruption, job_cycle, project_imports
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.output import Output

# No cycle starts while an outcome this old is unrecorded, which limits what a crash repeats.
MAX_UNRECORDED_SECONDS = 0.1


class Worker:
    def __init__(self, channel: Channel, output: Output) -> None:
        self._channel = channel
        kinds = Kinds(self._start_child, project_imports.name_of)
        self._outside = job_cycle.Outside(output, kinds, lambda r: channel.send(Responded(r)))
        self._permitted = False
        self._job: Job | None = None
        self._payload: Payload | None = None
        self._child: ChildResult | None = None
        self._recorded = 0
        self._halted = False

    def serve(self) -> None:
        while True:
            self._job = None
            self._channel.send(Ready())
            while self._job is None:
                self._listen(block=True)
            self._run(self._job)

    def _run(self, job: Job) -> None:
        interruption.reset()
        ended_at: list[float] = []
        for index, trigger in enumerate(job.triggers):
            body = self._body(trigger)
            throttled = index and job.flow.throttle
            if throttled and body is not None and not filters.skips(job.flow, trigger, body):
                self._wait_for_permit()
            if not self._may_start(ended_at) or (index and time.monotonic() > job.start_by):
                return
            if body is None:
                now = datetime.now(UTC)
                ended = Ended(now, now, error="Failed to read file from storage", permanent=True)
            else:
                attempt = 1 if index else job.attempt
                ended = job_cycle.run(job, trigger, body, attempt, self._outside)
            self._channel.send(ended)
            ended_at.append(time.monotonic())
            if ended.error or ended.interrupted:
                return

    def _may_start(self, ended_at: list[float]) -> bool:
        self._listen(block=False)
        while not (self._halted or interruption.requested()):
            all_recorded = self._recorded == len(ended_at)
            if all_recorded or time.monotonic() - ended_at[self._recorded] < MAX_UNRECORDED_SECONDS:
                return True
            self._listen(block=True)
        return False

    def _wait_for_permit(self) -> None:
        self._permitted = False
        self._channel.send(PermitWanted())
        while not (self._permitted or self._halted):
            self._listen(block=True)

    def _body(self, trigger: TriggerEvent) -> bytes | None:
        if trigger.object is None:
            return trigger.body
        self._channel.send(PayloadWanted(trigger.object))
        while self._payload is None and not self._halted:
            self._listen(block=True)
        payload, self._payload = self._payload, None
        return payload.body if payload else None

    def _start_child(self, wanted: ChildWanted) -> ChildResult:
        with interruption.shielded:
            self._channel.send(wanted)
        while self._child is None:
            self._listen(block=True)
        child, self._child = self._child, None
        return child

    def _listen(self, *, block: bool) -> None:
        for message in self._channel.receive(block=block):
            match message:
                case Recorded():
                    self._recorded = message.count
                case Job():
                    self._job, self._payload, self._recorded, self._halted = message, None, 0, False
                case Halt():
                    self._halted = True
                case PermitGiven():
                    self._permitted = True
                case ChildResult():
                    self._child = message
                case Payload():
                    self._payload = message


def main() -> None:
    channel = Channel()
    faulthandler.enable(2)
    interruption.install()
    output = Output(channel, int(sys.argv.pop()))
    output.install()
    project_imports.install(int(sys.argv.pop()))
    Worker(channel, output).serve()


if __name__ == "__main__":
    main()
