"""Serves the search box, which takes an id or its start, a label, a name or any text."""

from typing import Literal, NamedTuple

from litestar import Response, get
from litestar.params import FromQuery

from tidegate.basics.ranges import END
from tidegate.replies import Page as Listed
from tidegate.replies import RunStatus, TriggerStatus
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api import triggers
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, access
from tidegate_gateway.console.rendering import Page, page, query
from tidegate_gateway.projection import runs, search
from tidegate_gateway.projection import triggers as trigger_queries
from tidegate_gateway.projection.filters import ANY_LABEL, Asked
from tidegate_gateway.projection.snapshot import Snapshot

_SHOWN = 20
_WHOLE_ID = 32


class _Hits(NamedTuple):
    """Holds what the indexes find at once."""

    # Each of these is a section of the console and a name in it.
    named: list[tuple[str, str]]
    similar: list[tuple[str, str]]
    triggers: list[TriggerStatus]
    runs: list[RunStatus]
    labelled: dict[str, Listed[TriggerStatus]]

    @property
    def places(self) -> list[str]:
        """Returns the addresses that the text stands for exactly."""
        places = [f"/{section}/{name}" for section, name in self.named]
        places += (f"/triggers/{trigger.id}" for trigger in self.triggers)
        places += (f"/runs/{run.id}" for run in self.runs)
        for label, found in self.labelled.items():
            first, *more = found.items
            places.append(f"/triggers?{query(label=label)}" if more else f"/triggers/{first.id}")
        return list(dict.fromkeys(places))


def _to(address: str) -> Page:
    return Response(b"", status_code=303, media_type="text/html", headers={"Location": address})


async def to_whole_id(
    gateway: Gateway, section: Literal["triggers", "runs"], start: str
) -> Page | None:
    """Leads from the start of an id to its page, or to the choice among several."""
    if len(start) >= _WHOLE_ID:
        return None
    ids = await gateway.projection.search(
        lambda view: trigger_queries.ids_starting(view, section, start)
    )
    if not ids or start in ids:
        return None
    return _to(f"/search?{query(q=start)}" if ids[1:] else f"/{section}/{ids[0]}")


def _hits(view: Snapshot, asker: Access, text: str) -> _Hits:
    catalog, folded = view.catalog, text.casefold()
    names = [("flows", name) for name in catalog.flows]
    names += (("topics" if w.is_topic else "webhooks", n) for n, w in catalog.webhooks.items())
    alike = sorted(one for one in names if folded in one[1].casefold())
    named = [one for one in alike if one[1].casefold() == folded]
    by_id = trigger_queries.statuses(view, trigger_queries.ids_starting(view, "triggers", text))
    of_runs = (runs.status(view, one) for one in trigger_queries.ids_starting(view, "runs", text))
    name, _, value = map(str.strip, text.partition(":"))
    labels = [f"{ANY_LABEL}:{text}", *([f"{name}:{value}"] if name and value else [])]
    labelled = {
        label: search.search(view, [Asked(label=label).parsed(catalog.timezone)], END, _SHOWN)
        for label in (labels if asker.private else ())
    }
    return _Hits(
        named,
        [one for one in alike if one not in named],
        list(filter(None, map(asker.trigger, by_id))),
        [asker.run(run) for run in of_runs if run],
        {label: found for label, found in labelled.items() if found.items},
    )


@get("/search")
async def search_page(gateway: Backend, request: AnyRequest, q: FromQuery[str] = "") -> Page:
    asker, in_text, reached = access(request), None, None
    if not (text := q.strip()):
        return _to("/triggers")
    hits = await gateway.projection.search(lambda view: _hits(view, asker, text))
    places = hits.places
    # Reading the bodies can take seconds, so it is left to a link if there is an exact hit.
    if not places and asker.private:
        wanted = triggers.filter_of(gateway, asker, Asked(q=text))
        in_text = await triggers.page_of(gateway, asker, wanted, text, _SHOWN, None)
        if cursor := in_text.next:
            reached = gateway.projection.read(lambda view: search.received_at(view, int(cursor)))
        elif not hits.similar:
            places = [f"/triggers/{trigger.id}" for trigger in in_text.items]
    if len(places) == 1:
        return _to(places[0])
    shown = {
        "hits": hits,
        "in_text": in_text,
        "reached": reached,
        "most_ids": trigger_queries.MOST_IDS,
    }
    return page(request, "search", text=text, **shown)
