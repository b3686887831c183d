"""Has one module for each of the console's pages, or for a few that belong together."""

from litestar import Router

from tidegate_gateway.console.pages import (
    acts,
    failures,
    flows,
    history,
    overview,
    runs,
    sources,
    triggers,
)

_MODULES = (overview, failures, acts, flows, sources, history, runs, triggers)
router = Router(
    "/",
    route_handlers=[one for module in _MODULES for one in module.handlers],
    include_in_schema=False,
)
