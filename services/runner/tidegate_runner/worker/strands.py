"""Keeps a worker's strands: runs each one's cycles in turn, and takes the runner's news of it."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction

import msgspec

from tidegate.basics import wall_clock
from tidegate.context import Context
from tidegate.model.events import Emitted, Journal, TriggerEvent
from tidegate.steps import project_imports, python_step
from tidegate.steps.calls import Call, Calls
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.steps.kinds import Kinds
from tidegate_runner.protocol import (
    MAX_UNRECORDED_SECONDS,
    Answer,
    Assignment,
    ChildAnswered,
    ChildAsked,
    CopyWanted,
    Counts,
    Done,
    Ended,
    Halt,
    Interrupt,
    Job,
    JournalWanted,
    Payload,
    PayloadWanted,
    Question,
    Recalled,
    Recorded,
    Responded,
    Staged,
    StageWanted,
    ToRunner,
    Work,
    state_key,
)
from tidegate_runner.worker import interruption, job_cycle
from tidegate_runner.worker.channel import Channel
from tidegate_runner.worker.journal_storage import StrandStorage, Unstored
from tidegate_runner.worker.marks import Marks
from tidegate_runner.worker.output import CycleLog, Output


class Strand:
    def __init__(self, job: Job, assignment: Assignment) -> None:
        self.job = job
        self.id = assignment.strand
        self.assignment = assignment
        self.halted = self.interrupted = False
        self.recorded = 0
        self.answer: Answer | None = None
        self.on_interrupt: Callable[[], None] | None = None
        self.log: CycleLog | None = None
        # The last cycle's end waits here, to leave in one write with the strand's own.
        self.unsent: list[ToRunner] = []


class Strands:
    def __init__(self, channel: Channel, output: Output, counts: Counts, marks: Marks) -> None:
        self.channel = channel
        self.output = output
        self.new: deque[Strand] = deque()
        self.present: dict[int, Strand] = {}
        self.on_work: Callable[[], None] | None = None
        self._marks = marks
        self._counts = counts
        self._unstored = Unstored(channel, counts)
        self._halts_read = 0
        self._news = list[asyncio.Future[None]]()
        self._functions: dict[str, Callable[[Context], object]] = {}
        self._async: set[str] = set()
        # This is a copy, so that commands do not see what Python steps add to the environment.
        self._environment = dict(os.environ)

    def listen(self, *, block: bool = False) -> None:
        with interruption.shielded:
            messages = self.channel.receive(block=block)
        while messages and self._news:
            if not (news := self._news.pop()).done():
                news.set_result(None)
        for message in messages:
            self._halts_read += isinstance(message, Halt)
            if isinstance(message, Work):
                wall_clock.adopt(message.job.clock_origin)
                for assignment in message.strands:
                    self.present[assignment.strand] = fresh = Strand(message.job, assignment)
                    self.new.append(fresh)
                if self.on_work:
                    self.on_work()
            elif strand := self.present.get(message.strand):
                _tell(strand, message)

    def load(self, flow_id: str, target: str) -> Callable[[Context], object]:
        if target not in self._functions:
            with self._marks.importing(flow_id, target.partition(":")[0]):
                self._functions[target] = python_step.load(target, project_imports.name_of)
            if iscoroutinefunction(self._functions[target]):
                self._async.add(target)
        return self._functions[target]

    def calls(self, strand: Strand) -> Calls[None]:
        job, work, ended_at = strand.job, strand.assignment, list[float]()
        load, start_child = partial(self.load, job.flow_id), partial(self._start_child, strand)
        outside = job_cycle.Outside(
            Kinds(start_child, load, self.output.feed, self._environment, self._async),
            lambda response: self.channel.send(Responded(strand.id, response)),
            partial(self._body, strand),
            partial(self._copy_body, strand),
            partial(self._stage, strand),
        )
        for place, trigger in enumerate(work.triggers):
            if ended_at:
                self.channel.send(strand.unsent.pop())
                is_decided = partial(self._is_decided, strand, ended_at)
                if not is_decided():
                    self.listen()
                if not is_decided():
                    yield Call(partial(self._until, is_decided))
                if strand.halted or self._marks.spent or interruption.requested():
                    return
            members = []
            for member in (trigger, *work.others):
                if (body := (yield from job_cycle.body_of(member, outside))) is None:
                    now, error = wall_clock.now(), "Failed to read file from storage"
                    strand.unsent.append(Ended(strand.id, now, now, error=error, permanent=True))
                    return
                members.append((member, body))
            kept = (yield Call(partial(self._journal, strand))) if place in work.again else {}
            storage = StrandStorage(self._unstored, strand.id)
            key = state_key(job.state_by, trigger)
            state = None if job.state_by == "nothing" else work.states.get(key, b"")
            attempt = job_cycle.Attempt(members, work.attempts[place], kept, storage, state)
            strand.log = self.output.begin_cycle(strand.id, job.flow_id)
            ended = yield from job_cycle.run(job, attempt, strand.log, outside)
            storage.is_open = False
            if ended.state is not None:
                work.states[key] = ended.state
            self.output.end_cycle(strand.log)
            strand.unsent.append(ended)
            ended_at.append(time.monotonic())
            self._marks.weigh(job.flow_id)
            if ended.error or ended.interrupted:
                return

    def finish(self, strand: Strand) -> None:
        """Tells the runner of any marks first, as it may lend the worker to another flow next."""
        del self.present[strand.id]
        if not self.present:
            self._marks.inspect(strand.job.flow_id)
        self.channel.send(*self._marks.news(), *strand.unsent, Done(strand.id))

    def _is_decided(self, strand: Strand, ended_at: list[float]) -> bool:
        """Tells whether the strand knows if it may start its next cycle."""
        if strand.halted or self._halts_read < self._counts.halts:
            return strand.halted
        if strand.recorded >= len(ended_at):
            return True
        return time.monotonic() - ended_at[strand.recorded] < MAX_UNRECORDED_SECONDS

    async def _until(self, condition: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self.channel.fileno(), self.listen)
        while not condition():
            self._news.append(news := loop.create_future())
            await news

    async def _ask(self, strand: Strand, question: Question) -> Answer | None:
        strand.answer = None
        with interruption.shielded:
            self.channel.send(question)
        await self._until(lambda: strand.answer)
        answer, strand.answer = strand.answer, None
        return answer

    async def _body(self, strand: Strand, trigger: TriggerEvent) -> bytes | None:
        answer = await self._ask(strand, PayloadWanted(strand.id, trigger.object or ""))
        assert isinstance(answer, Payload)
        return answer.body

    async def _copy_body(self, strand: Strand) -> bool:
        answer = await self._ask(strand, CopyWanted(strand.id))
        assert isinstance(answer, Payload)
        return answer.body is not None

    async def _stage(self, strand: Strand, events: list[Emitted]) -> int:
        answer = await self._ask(strand, StageWanted(strand.id, msgspec.json.encode(events)))
        assert isinstance(answer, Staged)
        return answer.seq

    async def _journal(self, strand: Strand) -> Journal:
        answer = await self._ask(strand, JournalWanted(strand.id))
        assert isinstance(answer, Recalled)
        return answer.journal

    async def _start_child(self, strand: Strand, wanted: ChildWanted) -> ChildResult:
        answer = await self._ask(strand, ChildAsked(strand.id, wanted))
        assert isinstance(answer, ChildAnswered)
        return answer.result


def _tell(strand: Strand, message: Recorded | Halt | Interrupt | Answer) -> None:
    match message:
        case Recorded():
            strand.recorded = message.count
        case Halt():
            strand.halted = True
        case Interrupt():
            strand.halted = strand.interrupted = True
            if strand.on_interrupt:
                strand.on_interrupt()
        case _:
            strand.answer = message
