from tidegate import Context

STOCK = {"A-1": 12, "B-2": 0}


def look_up(ctx: Context) -> None:
    sku = ctx.trigger.form.get("text", "").strip().upper()
    known = f"Try one of {', '.join(STOCK)}."
    ctx.respond(body={"text": f"{sku}: {STOCK[sku]} in stock" if sku in STOCK else known})
