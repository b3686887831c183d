"""The shop answers GET /orders?after=CURSOR with {"orders": [...], "cursor": ..., "more": ...}."""

import httpx

# A failure takes back all pages of its cycle, so a cycle reads few. The next tick reads on.
MOST_PAGES = 10


def poll(ctx):
    for _ in range(MOST_PAGES):
        after = {"after": ctx.state.get("cursor", 0)}
        page = httpx.get(f"{ctx.variables['shop']}/orders", params=after).raise_for_status().json()
        for order in page["orders"]:
            ctx.emit("new_order", order)
        ctx.state["cursor"] = page["cursor"]
        if not page["more"]:
            return


def import_order(ctx):
    ctx.log(f"Importing order {ctx.trigger.json()['id']}")
