"""What `up` prints once it is ready."""

import os
import shlex

from tidegate import broker
from tidegate.catalog import Catalog
from tidegate.settings import Settings

_LISTED = 10


def text(settings: Settings, url: str, catalog: Catalog, changed: int) -> str:
    from_environment = bool(os.environ.get("TIDEGATE_ADMIN_TOKEN"))
    rows = [
        ("project", f"{settings.project} (definitions changed: {changed})"),
        ("broker", broker.without_credentials(settings.nats)),
        (
            "admin token",
            "TIDEGATE_ADMIN_TOKEN" if from_environment else settings.data / "admin-token",
        ),
    ]
    webhooks = list(catalog.webhooks.values())
    rows += [(f"webhook {webhook.name}", webhook.url(url)) for webhook in webhooks[:_LISTED]]
    if len(webhooks) > _LISTED:
        rows.append(("more webhooks", "tidegate webhooks"))
    for flow in catalog.flows.values():
        if (reason := catalog.switch(flow).off_because) and len(rows) < 3 * _LISTED:
            rows.append((f"inactive flow {flow.name}", repr(reason[:200])))
    width = max(len(label) for label, _ in rows)
    lines = [f"Tidegate is ready at {url}", ""]
    lines += [f"  {label:<{width}}  {value}" for label, value in rows]
    if webhooks:
        address = webhooks[0].url(url) + ("?t=TOKEN" if webhooks[0].definition.token else "")
        body = "-H 'Content-Type: application/json' -d '{\"order\": 1001}'"
        lines += ["", "Try it:", f"  curl {shlex.quote(address)} {body}", "  tidegate runs"]
    return "\n".join([*lines, "", "Ctrl-C stops it."])
