"""Groups open failures by their cause, so that each group can be dealt with at once."""

import hashlib
import re
import sqlite3
from collections.abc import Iterator
from typing import Literal

from tidegate.model.outcomes import MEMBERS_ERROR
from tidegate.replies import Cause
from tidegate_gateway.projection import unfinished
from tidegate_gateway.projection.snapshot import Snapshot, moment

# An HTTP status tells causes apart, and so does a step's number. Other numbers and values do not.
_KEPT = r"(?P<kept>\bstep \d+|\banswered \d{3}\b|\bcode \d+)"
_PARTICULAR = re.compile(rf"""{_KEPT}|"[^"]*"?|'[^']*'?|[^\s/]*[\d@][^\s/]*""")
_GROUPED = (
    "SELECT cause, flow, count(*), error, triggers.id, max(finished_at) FROM {}"
    " CROSS JOIN triggers USING (seq) WHERE {} AND error IS NOT NULL GROUP BY cause, flow"
)
_PARKED = "parked = 1 AND flow = coalesce(?, flow)"
_LATEST_OF_EACH = (
    "seq IN (SELECT value FROM json_each(?)) AND flow = ? AND run ="
    " (SELECT max(run) FROM cycles AS own WHERE own.seq = cycles.seq AND own.flow = cycles.flow)"
)


def of(error: str) -> str:
    """Returns a digest, since it stands in URLs and the error may quote a body."""
    # Most members of a batch keep only this much of its error.
    general = _PARTICULAR.sub(lambda found: found["kept"] or "#", error[:MEMBERS_ERROR])
    return hashlib.sha256(general.encode()).hexdigest()[:12]


def open_ones(view: Snapshot, flow: str | None) -> list[Cause]:
    """Returns the largest groups first."""
    return sorted(_groups(view, flow), key=lambda group: -group.count)


def _groups(view: Snapshot, name: str | None) -> Iterator[Cause]:
    query = _GROUPED.format("cycles INDEXED BY cycles_parked", _PARKED)
    rows = view.db.execute(query, (name,))
    yield from (_group("parked", row) for row in rows if row["flow"] in view.catalog.flows)
    query = _GROUPED.format("cycles INDEXED BY cycles_by_trigger", _LATEST_OF_EACH)
    for applied in unfinished.failing_flows(view):
        if name not in (None, applied.name):
            continue
        held = [key.first for key in unfinished.held(view, applied)]
        retrying = unfinished.being_retried(view, applied)
        for row in view.db.execute(query, (str(held), applied.name)):
            yield _group("held", row)
        for row in view.db.execute(query, (str(retrying), applied.name)):
            yield _group("retrying", row)


def _group(state: Literal["parked", "held", "retrying"], row: sqlite3.Row) -> Cause:
    cause, flow, count, error, trigger_id, failed_at = row
    return Cause(cause, flow, state, count, error, trigger_id, moment(failed_at))
