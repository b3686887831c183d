"""Composes the text that `up` prints once it is ready."""

import os
import shlex
from collections.abc import Iterator

from tidegate.model.catalog import Catalog
from tidegate.service import broker
from tidegate.service.settings import Settings

_LISTED = 10


def text(settings: Settings, url: str, catalog: Catalog, outcome: str) -> str:
    token_file = settings.data / "admin-token"
    token_source = "TIDEGATE_ADMIN_TOKEN" if os.environ.get("TIDEGATE_ADMIN_TOKEN") else token_file
    rows = [
        ("project", f"{settings.project} ({outcome})"),
        ("console", f"{url}/"),
        ("broker", broker.without_credentials(settings.nats)),
        ("admin token", token_source),
    ]
    addresses = list(_addresses(catalog, url))
    rows += [(label, address) for label, address, _ in addresses[:_LISTED]]
    if len(addresses) > _LISTED:
        rows.append(("more addresses", "tidegate webhooks, tidegate flows"))
    for flow in catalog.flows.values():
        if (reason := catalog.switch(flow).off_because) and len(rows) < 3 * _LISTED:
            rows.append((f"inactive flow {flow.name}", repr(reason[:200])))
    width = max(len(label) for label, _ in rows)
    lines = [f"Tidegate is ready at {url}", ""]
    lines += [f"  {label:<{width}}  {value}" for label, value in rows]
    first = next(iter(catalog.addressed.values()), None)
    if first and (first.definition.verify or first.definition.token):
        lines += ["", "Try it:", f"  tidegate send {first.name} --wait"]
    elif addresses:
        _, address, token = addresses[0]
        address += ("&t=TOKEN" if "?" in address else "?t=TOKEN") if token else ""
        body = "-H 'Content-Type: application/json' -d '{\"order\": 1001}'"
        lines += ["", "Try it:", f"  curl {shlex.quote(address)} {body}", "  tidegate runs"]
    return "\n".join([*lines, "", "Ctrl-C stops it."])


def _addresses(catalog: Catalog, url: str) -> Iterator[tuple[str, str, str | None]]:
    for webhook in catalog.addressed.values():
        yield f"webhook {webhook.name}", webhook.url(url), webhook.definition.token
    for flow in catalog.flows.values():
        if (address := flow.url(url)) and (trigger := flow.definition.url_trigger):
            yield f"URL trigger {flow.name}", address, trigger.token
