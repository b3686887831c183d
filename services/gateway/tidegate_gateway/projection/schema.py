"""Defines the projection's tables, which hold no bodies and are rebuilt when FORMAT changes."""

from pathlib import Path

FORMAT = 7
BLOCK = 1024

TABLES = """
-- The erasures up to `erased` are done in the log, and those up to `swept` in this file too.
CREATE TABLE meta (log_id TEXT, triggers INTEGER, runs INTEGER, erased INTEGER, swept INTEGER);

-- The last event that was read from each stream, which tells if the log has lost its end.
CREATE TABLE marks (stream TEXT PRIMARY KEY, seq INTEGER, checksum INTEGER);

-- What the broker has lost.
CREATE TABLE damages (event INTEGER PRIMARY KEY, stream TEXT, count INTEGER, noticed_at REAL);
CREATE TABLE lost (id TEXT PRIMARY KEY, event INTEGER, webhook TEXT, received_at REAL);

-- Up to `purged`, a queue's triggers are no longer in the log.
CREATE TABLE queues (id INTEGER PRIMARY KEY, subject TEXT UNIQUE, total INTEGER, purged INTEGER);

-- A waiting trigger has no status of its own: it lies past its flow's place.
-- `only_for` holds the ids of the flows that a replay is limited to, with spaces between.
-- A trigger gets a further row each time it is woken. `leg` is 0 in its first, and else `seq`.
-- `purged` is 1 if it was purged by itself, from behind one that still waits.
-- `ordinal` counts within the queue, so that a backlog is a subtraction.
-- `written_off` is the run-stream event that keeps one which never had an outcome.
CREATE TABLE triggers (
    seq INTEGER PRIMARY KEY, id TEXT, queue INTEGER, kind TEXT, webhook TEXT,
    received_at REAL, size INTEGER, content_type TEXT, due_at REAL, ticks INTEGER, replay_of TEXT,
    leg INTEGER, caused_by TEXT, reason TEXT, only_for TEXT, key TEXT, ordinal INTEGER,
    written_off INTEGER, purged INTEGER, UNIQUE (id, leg)
);
CREATE INDEX triggers_by_queue ON triggers (queue);
CREATE INDEX triggers_by_webhook ON triggers (webhook);
CREATE INDEX triggers_caused ON triggers (caused_by) WHERE caused_by IS NOT NULL;
CREATE INDEX triggers_replayed ON triggers (replay_of) WHERE replay_of IS NOT NULL;
CREATE INDEX triggers_written_off ON triggers (written_off) WHERE written_off IS NOT NULL;

CREATE TABLE labels (seq INTEGER, name TEXT, value TEXT, PRIMARY KEY (seq, name)) WITHOUT ROWID;
CREATE INDEX labels_by_value ON labels (value, seq);
CREATE TRIGGER labels_go AFTER DELETE ON triggers BEGIN DELETE FROM labels WHERE seq = old.seq; END;

-- `event` is the TriggersErased that names it.
CREATE TABLE erased (seq INTEGER PRIMARY KEY, event INTEGER);
-- These triggers' errors may quote an erased one, and other events still repeat them.
CREATE TABLE hidden_errors (seq INTEGER PRIMARY KEY, event INTEGER);

CREATE TABLE acts (
    seq INTEGER PRIMARY KEY, time REAL, who TEXT, action TEXT, flow TEXT, target TEXT,
    count INTEGER, trigger_id TEXT
);
CREATE TABLE acted_on (id TEXT, act INTEGER, PRIMARY KEY (id, act)) WITHOUT ROWID;

-- When the triggers of each 1,024 sequences were received, so that a search by time can skip most.
CREATE TABLE blocks (block INTEGER PRIMARY KEY, earliest REAL, latest REAL);

-- For the console's charts: what ended in the `width` seconds from `start`.
CREATE TABLE activity (
    width INTEGER, start INTEGER, flow_id TEXT, cycles INTEGER, failed INTEGER, waits INTEGER,
    waited REAL, longest REAL, PRIMARY KEY (width, start, flow_id)
) WITHOUT ROWID;

CREATE TABLE lanes (
    flow_id TEXT, number INTEGER, state BLOB, PRIMARY KEY (flow_id, number)
) WITHOUT ROWID;

-- The lanes' unfinished keys. `held` and `retrying` repeat what `failure` says.
CREATE TABLE unfinished (
    flow_id TEXT, queue TEXT, name TEXT, first INTEGER, last INTEGER, count INTEGER, failure BLOB,
    held INTEGER, retrying INTEGER, PRIMARY KEY (flow_id, queue, name)
) WITHOUT ROWID;

-- Each open run has the sequences of its cycles in progress, which lie from `low` to `high`.
CREATE TABLE running (
    flow_id TEXT, run_id TEXT, queue TEXT, low INTEGER, high INTEGER, seqs TEXT,
    PRIMARY KEY (flow_id, run_id)
) WITHOUT ROWID;

-- A row without an id stands for outcomes that no run made. `last` is its latest event.
CREATE TABLE runs (
    seq INTEGER PRIMARY KEY, last INTEGER, flow TEXT, flow_id TEXT, id TEXT UNIQUE, status TEXT,
    kind TEXT, cycles INTEGER, started_at REAL, finished_at REAL, error TEXT, reason TEXT,
    steps BLOB
);
CREATE INDEX runs_by_flow ON runs (flow) WHERE id IS NOT NULL;
CREATE INDEX runs_by_status ON runs (status, flow) WHERE status != 'SUCCESS';

-- `parked` is 1 while the trigger is, and -1 once a later row speaks for it.
-- `course` says which steps did not run, and where it paused. Most cycles have none.
-- `cause` is equal for errors of one kind.
CREATE TABLE cycles (
    seq INTEGER, run INTEGER, flow TEXT, status TEXT, attempt INTEGER, started_at REAL,
    finished_at REAL, error TEXT, reason TEXT, retry_at REAL, parked INTEGER, steps BLOB,
    course BLOB, cause TEXT, PRIMARY KEY (run, seq)
) WITHOUT ROWID;
CREATE INDEX cycles_by_trigger ON cycles (seq);
CREATE INDEX cycles_parked ON cycles (seq) WHERE parked = 1;
CREATE INDEX cycles_by_cause ON cycles (cause, seq) WHERE cause IS NOT NULL;
CREATE INDEX cycles_by_flow ON cycles (flow, seq);
CREATE INDEX cycles_by_status ON cycles (status, seq) WHERE status != 'SUCCESS';

-- The open pauses. `record` is the event that holds the trigger.
CREATE TABLE pauses (
    flow_id TEXT, seq INTEGER, record INTEGER, PRIMARY KEY (flow_id, seq)
) WITHOUT ROWID;

CREATE TABLE results (run_id TEXT, seq INTEGER, event INTEGER, value TEXT, UNIQUE (run_id, seq));

CREATE INDEX results_by_trigger ON results (seq);

CREATE TABLE counts (
    flow_id TEXT, status TEXT, count INTEGER, PRIMARY KEY (flow_id, status)
) WITHOUT ROWID;

CREATE TABLE lines (
    run_id TEXT, number INTEGER, event INTEGER, seq INTEGER, flow TEXT, time REAL, level TEXT,
    message TEXT, step INTEGER, UNIQUE (run_id, number)
);
CREATE INDEX lines_by_trigger ON lines (seq);
"""


def skipped_ticks(tick_queue: str) -> str:
    """Names a queue that only the projection has, so skipped ticks never count as waiting."""
    return f"{tick_queue.rpartition('.')[0]}.skipped"


def database(folder: Path) -> Path:
    return folder / "status.sqlite"


def identity(path: Path) -> int | None:
    """Returns the inode, which shows if the file was replaced under an open connection."""
    try:
        return path.stat().st_ino
    except OSError:
        return None
