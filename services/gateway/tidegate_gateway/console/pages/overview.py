"""Serves the Overview, which says first whether anything needs a person."""

import asyncio
import sqlite3
from typing import Annotated, Any, get_args

from litestar import get
from litestar.params import QueryParameter

from tidegate.basics.ranges import END
from tidegate.replies import Finding
from tidegate_gateway.api import doctor
from tidegate_gateway.api.backend import AnyRequest, Backend, access
from tidegate_gateway.console import charts, flow_rows
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot

_FINDINGS, _FLOWS, _RUNS = 6, 12, 10


def _urgency(finding: Finding) -> tuple[bool, int]:
    """What is wrong with the installation comes first, as it may be the cause of the rest."""
    kinds = get_args(doctor.Kind)
    rank = kinds.index(finding.kind) if isinstance(finding, doctor.Concern) else -1
    return finding.level != "problem", rank


@get("/")
async def overview(
    gateway: Backend,
    request: AnyRequest,
    every: Annotated[bool, QueryParameter(name="all")] = False,
) -> Page:
    asker = access(request)
    found = await doctor.findings(gateway, asker, recent=True)
    wrong = sorted((one for one in found if one.level != "ok"), key=_urgency)
    shown = wrong if every else wrong[:_FINDINGS]
    await gateway.backlog.freshen()

    def read(view: Snapshot) -> dict[str, Any]:
        flows = view.catalog.flows
        concerns = (one for one in shown if isinstance(one, doctor.Concern))
        names = [one.name for one in concerns if one.kind in ("stopped", "off")]
        off = [flows[name] for name in names if name in flows]
        # Flows that need a person come first, the most urgent at the top.
        urgent = (one.name for one in wrong if isinstance(one, doctor.Concern))
        first = list(dict.fromkeys([*filter(flows.__contains__, urgent), *sorted(flows)]))[:_FLOWS]
        return {
            "charts": charts.overview(view, gateway.backlog.now, gateway.backlog.peaks),
            "inactive": {
                flow.name: (
                    flow_rows.row(view, asker, flow).flow,
                    flow_rows.while_off(flow.definition),
                )
                for flow in off
            },
            "rows": [flow_rows.row(view, asker, flows[name]) for name in first],
            "flow_count": len(flows),
            "runs": list(map(asker.run, run_queries.search(view, None, None, END, _RUNS).items)),
        }

    try:
        # The findings have just waited for the projection.
        status = await asyncio.to_thread(gateway.projection.read, read)
    except (Behind, sqlite3.DatabaseError):
        # The findings say why, and they matter most at such a time.
        status = {"charts": None, "inactive": {}}
    return page(request, "overview", findings=shown, count=len(wrong), **status)


handlers = [overview]
