"""Defines a lane's stored state, and the event that carries it."""

from datetime import datetime

from tidegate.model.events.event import Event, Places
from tidegate.model.subjects import Lane
from tidegate.project.definitions import Record


class Stop(Record, frozen=True):
    """Holds a lane back until its flow is activated again."""

    activation: int
    run_id: str
    trigger_id: str
    error: str
    # This is true if the failure stopped the lane only because too many keys are held.
    held: bool = False


class Failure(Record, frozen=True):
    """Says what has gone wrong so far with the first unfinished trigger of a key."""

    seq: int
    attempts: int
    # The next three matter only while the trigger waits for a retry.
    retry_at: datetime | None = None
    retries: int = 0
    since: datetime | None = None
    # An activation or a request to retry ends the wait if it is later than this revision.
    activation: int = 0
    held: bool = False
    # Its cycle was in progress when a process died this often, and `deaths` of those were runners.
    crashes: int = 0
    deaths: int = 0
    # A batch has the key's triggers up to `last`. Its journal stays with the one at `origin`.
    last: int = 0
    origin: int = 0
    # The flow had this `size` then. A smaller one splits the batch.
    size: int = 0
    # The batch is the replay of a parked one, and goes on from the journals at these sequences.
    inherited: list[int] = []

    @property
    def journals(self) -> list[int]:
        return [*self.inherited, self.origin or self.seq]


class Unfinished(Record, frozen=True):
    """Stands for the `count` triggers of one key, from `seq` to `last`, that are not final."""

    seq: int
    last: int
    # This includes triggers that have been discarded, until the lane comes to them.
    count: int = 1
    failure: Failure | None = None
    # If this is false, the first of them lies at `seq` or later, and has yet to be found.
    found: bool = True


class Alarm(Record, frozen=True):
    """Stands for a start of the `on_failure` flow that has yet to be stored."""

    run_id: str
    trigger_id: str
    error: str
    deactivated: bool
    # It continues the failed trigger's chain of events, or a loop through it would never end.
    depth: int = 0

    @property
    def id(self) -> str:
        return f"{self.run_id}.{self.trigger_id}"


class LaneState(Record, frozen=True):
    """Holds the part of a lane's state that stays small. Every event of the lane repeats it."""

    places: Places = {}
    # Between its place and this sequence, a queue's triggers are final unless their key says not.
    read: Places = {}
    # This is the last trigger of a queue that has finished, if it lies past the place.
    finished: Places = {}
    # While a run is open, or many triggers are being gathered, this is the id of the runner.
    owner: str | None = None
    # This many keys are held.
    held: int = 0
    # Only format 1 has these two. A runner moves them into the lane's tables.
    failures: dict[str, Failure] = {}
    alarms: list[Alarm] = []
    stop: Stop | None = None
    last_runtime: datetime | None = None
    failed_runs: int = 0
    # If a tick's run was cut short, this counts the cycles that the tick has already had.
    tick_cycles: int = 0
    # Tidegate itself cut off this trigger's run, so the plan does not count its next run.
    prepaid: int | None = None
    # No cycle starts under an older catalog revision, so this one's discards are sure to hold.
    revision: int = 0
    # It has saved a key's `ctx.state`, so a runner must read those before it starts a cycle.
    saves_state: bool = False


class Changes(Record, frozen=True):
    """Holds changes to a lane's tables, which can be large. A null entry removes that name."""

    # These are the unfinished keys, by queue and name.
    keys: dict[str, dict[str, Unfinished | None]] = {}
    alarms: dict[str, Alarm | None] = {}
    # A snapshot lists the sequences of each open run's events here, by the run's id.
    runs: dict[str, list[int]] = {}


class LaneEvent(Event, frozen=True, kw_only=True):
    flow: str
    flow_id: str
    lane_number: int = 0
    kind: str = ""
    queue: str = ""
    webhook: str | None = None
    state: LaneState
    changes: Changes | None = None
    # The lane's events after this sequence add up to its tables. Without it, those are empty.
    base: int | None = None

    @property
    def lane(self) -> Lane:
        return Lane(self.flow, self.flow_id, self.lane_number)


class LaneRestated(LaneEvent, frozen=True, kw_only=True):
    """Stores a lane's state outside a run, or a part of a snapshot of its tables."""
