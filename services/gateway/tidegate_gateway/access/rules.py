"""Says for every route who may call it, and what act it is. One without a rule is refused."""

from typing import NamedTuple

from tidegate_gateway.access.roles import Access, Role
from tidegate_gateway.http.problems import HttpError


class Rule(NamedTuple):
    role: Role
    # A success is recorded under this name.
    action: str | None = None
    private: bool = False
    # A reader needs to see every flow, since the answer is about them all.
    totals: bool = False


_READS, _VIEWS, _ADMIN = Rule(Role.READER), Rule(Role.VIEWER), Rule(Role.ADMIN)
_TOTALS, _PRIVATE = Rule(Role.READER, totals=True), Rule(Role.VIEWER, private=True)

RULES = {
    "GET /api/openapi.json": _READS,
    "GET /api/events": _READS,
    "GET /api/flows": _READS,
    "GET /api/flows/{name}": _READS,
    "GET /api/triggers": _READS,
    "GET /api/triggers/{trigger_id}": _READS,
    "GET /api/runs": _READS,
    "GET /api/runs/{run_id}": _READS,
    "GET /api/usage": _TOTALS,
    "GET /metrics": _TOTALS,
    "GET /api/acts": _VIEWS,
    "GET /api/doctor": _VIEWS,
    "GET /api/flows/{name}/held": _VIEWS,
    "GET /api/topics": _VIEWS,
    "GET /api/webhooks": _VIEWS,
    "GET /api/webhooks/{name}": _VIEWS,
    "GET /api/failures": _PRIVATE,
    "GET /api/flows/{name}/state": _PRIVATE,
    "GET /api/triggers/{trigger_id}/payload": _PRIVATE,
    "GET /api/triggers/{trigger_id}/request": _PRIVATE,
    "POST /api/flows/{name}/runs": Rule(Role.OPERATOR, "run"),
    "POST /api/flows/{name}/activate": Rule(Role.OPERATOR, "activate"),
    "POST /api/flows/{name}/deactivate": Rule(Role.OPERATOR, "deactivate"),
    "POST /api/runs/{run_id}/cancel": Rule(Role.OPERATOR, "cancel"),
    "POST /api/triggers/{trigger_id}/retry": Rule(Role.OPERATOR, "retry"),
    "POST /api/triggers/retry": Rule(Role.OPERATOR, "retry"),
    "POST /api/triggers/replay": Rule(Role.OPERATOR, "replay"),
    "POST /api/triggers/discard": Rule(Role.OPERATOR, "discard"),
    "GET /api/project": _ADMIN,
    "GET /api/flows/{name}/schedule": _ADMIN,
    "POST /api/schedules/preview": _ADMIN,
    # Services do this, and the event itself is the record.
    "POST /api/topics/{name}": _ADMIN,
    "POST /api/apply": Rule(Role.ADMIN, "apply"),
    "POST /api/triggers/erase": Rule(Role.ADMIN, "erase"),
    "POST /api/flows/{name}/backfill": Rule(Role.ADMIN, "backfill"),
    "POST /api/flows/{name}/token": Rule(Role.ADMIN, "rotate the token"),
    "POST /api/webhooks/{name}/token": Rule(Role.ADMIN, "rotate the token"),
    "PUT /api/flows/{name}": Rule(Role.ADMIN, "edit"),
    "DELETE /api/flows/{name}": Rule(Role.ADMIN, "remove"),
    "PUT /api/flows/{name}/schedule": Rule(Role.ADMIN, "set the schedule"),
    "DELETE /api/flows/{name}/schedule": Rule(Role.ADMIN, "remove the schedule"),
    "PUT /api/flows/{name}/state": Rule(Role.ADMIN, "set a state"),
    "DELETE /api/flows/{name}/state": Rule(Role.ADMIN, "empty a state"),
    # The console
    "GET /": _VIEWS,
    "GET /flows": _VIEWS,
    "GET /flows/{name}": _VIEWS,
    "GET /webhooks": _VIEWS,
    "GET /webhooks/{name}": _VIEWS,
    "GET /topics": _VIEWS,
    "GET /topics/{name}": _VIEWS,
    "GET /runs": _VIEWS,
    "GET /runs/{run_id}": _VIEWS,
    "GET /triggers": _VIEWS,
    "GET /triggers/{trigger_id}": _VIEWS,
    "GET /triggers/{trigger_id}/request": _PRIVATE,
    "GET /triggers/{trigger_id}/log": _PRIVATE,
    "GET /triggers/{trigger_id}/parts/{number}": _PRIVATE,
    "GET /search": _VIEWS,
    "GET /failures": _PRIVATE,
    "GET /acts": _VIEWS,
    "POST /sign-out": _VIEWS,
}


def check(asker: Access, route: str) -> None:
    """Raises HttpError if the caller may not use the route."""
    if (rule := RULES.get(route)) is None:
        raise HttpError(403, "no one may use this route")
    if asker.role is Role.READER and (rule.role or (rule.totals and asker.flows is not None)):
        raise HttpError(403, "a reader's token reads status and events, and nothing else")
    if asker.role < rule.role:
        needed = "the admin token" if rule.role is Role.ADMIN else 'the role "operator"'
        raise HttpError(403, f"this needs {needed}, which {asker.name} does not have")
    if rule.private:
        check_private(asker, "this")


def check_private(asker: Access, what: str) -> None:
    if not asker.private:
        raise HttpError(403, f"{what} can show what is in a body, which {asker.name} may not see")
