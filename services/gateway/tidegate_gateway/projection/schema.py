"""The projection's tables. It holds no bodies, and is rebuilt whenever FORMAT changes."""

from pathlib import Path

FORMAT = 1

TABLES = """
CREATE TABLE meta (log_id TEXT, triggers INTEGER, runs INTEGER);

CREATE TABLE queues (id INTEGER PRIMARY KEY, subject TEXT UNIQUE, total INTEGER);

-- A waiting trigger has no row of its own: it lies past its flow's place.
-- `ordinal` counts within the queue, so that a backlog is a subtraction.
CREATE TABLE triggers (
    seq INTEGER PRIMARY KEY, id TEXT UNIQUE, queue INTEGER, ordinal INTEGER, kind TEXT,
    received_at REAL, size INTEGER, content_type TEXT, webhook TEXT, due_at REAL, ticks INTEGER,
    reason TEXT
);
CREATE INDEX triggers_by_queue ON triggers (queue);

CREATE TABLE lanes (
    flow_id TEXT, number INTEGER, state BLOB, run_id TEXT, queue TEXT, current INTEGER,
    PRIMARY KEY (flow_id, number)
) WITHOUT ROWID;

-- A row without an id stands for triggers that were skipped without a run.
CREATE TABLE runs (
    seq INTEGER PRIMARY KEY, id TEXT UNIQUE, flow TEXT, flow_id TEXT, status TEXT, kind TEXT,
    cycles INTEGER, started_at REAL, finished_at REAL, error TEXT, reason TEXT
);
CREATE INDEX runs_by_flow ON runs (flow);
CREATE INDEX runs_by_status ON runs (status, flow) WHERE status != 'SUCCESS';

CREATE TABLE cycles (
    seq INTEGER, run INTEGER, flow TEXT, status TEXT, attempt INTEGER,
    started_at REAL, finished_at REAL, error TEXT, reason TEXT,
    PRIMARY KEY (run, seq)
) WITHOUT ROWID;
CREATE INDEX cycles_by_trigger ON cycles (seq);
CREATE INDEX cycles_by_flow ON cycles (flow, seq);
CREATE INDEX cycles_by_status ON cycles (status, seq) WHERE status != 'SUCCESS';

CREATE TABLE counts (
    flow_id TEXT, status TEXT, count INTEGER, PRIMARY KEY (flow_id, status)
) WITHOUT ROWID;

CREATE TABLE lines (
    run_id TEXT, number INTEGER, seq INTEGER, flow TEXT, time REAL, level TEXT, message TEXT,
    step INTEGER, UNIQUE (run_id, number)
);
CREATE INDEX lines_by_trigger ON lines (seq);
"""


def skipped_ticks(tick_queue: str) -> str:
    """A queue of the projection's own, so that ticks that were skipped never count as waiting."""
    return f"{tick_queue.rpartition('.')[0]}.skipped"


def database(folder: Path) -> Path:
    return folder / "status.sqlite"


def identity(path: Path) -> int | None:
    """Changes when the file is deleted or replaced under an open connection."""
    try:
        return path.stat().st_ino
    except OSError:
        return None
