"""Keeps and shows the course of a cycle: what became of each step, and where it paused."""

import sqlite3

import msgspec
from msgspec import Struct

from tidegate.basics.statuses import Status
from tidegate.model.events import Outcome, Pause
from tidegate.replies import Attempt, StepStatus, StepWay
from tidegate_gateway.projection.snapshot import moment


class Course(Struct, array_like=True):
    recalled: list[int] = []
    passed_over: list[int] = []
    pause: Pause | None = None
    batch: str | None = None


_course = msgspec.json.Decoder(Course)


def stored(outcome: Outcome) -> bytes | None:
    facts = (outcome.recalled, outcome.passed_over, outcome.pause, outcome.batch)
    return msgspec.json.encode(facts) if any(facts) else None


def of(cycle: sqlite3.Row) -> Course:
    return _course.decode(cycle["course"]) if cycle["course"] else Course()


def waiting_for(pause: Pause) -> str:
    until = pause.until.isoformat(timespec="seconds")
    if pause.webhook:
        return f'a delivery to "{pause.webhook}" in step "{pause.step}", until {until}'
    return f'the end of step "{pause.step}", at {until}'


def steps(cycle: sqlite3.Row, labels: list[str]) -> list[StepStatus]:
    course, times = of(cycle), msgspec.json.decode(cycle["steps"], type=list[float])
    ways = dict[int, StepWay]()
    # An error in the flow's `result` or its variables is no step's.
    if (cycle["error"] or "result").partition(":")[0] != "result" or cycle["status"] == "CANCELLED":
        ways[len(times)] = "failed" if cycle["error"] else "cancelled"
    elif course.pause:
        ways[len(times)] = "paused"
    ways.update((number, "journal") for number in course.recalled)
    ways.update((number, "passed over") for number in course.passed_over)
    names = dict(enumerate(labels, 1))
    return [
        StepStatus(names.get(number, f"step {number}"), ways.get(number, "ran"), took)
        for number, took in enumerate(times, 1)
    ]


def attempt(cycle: sqlite3.Row) -> Attempt:
    """The row must also have its run's id and the labels of its steps."""
    return Attempt(
        flow=cycle["flow"],
        run_id=cycle["run_id"],
        attempt=cycle["attempt"],
        status=Status.ERROR if cycle["error"] else Status(cycle["status"]),
        started_at=moment(cycle["started_at"]),
        finished_at=moment(cycle["finished_at"]),
        error=cycle["error"],
        steps=steps(cycle, msgspec.json.decode(cycle["labels"] or b"[]", type=list[str])),
    )
