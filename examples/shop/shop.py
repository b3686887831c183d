"""Books orders into a SQLite file, with the database's transaction tied to the cycle."""

import sqlite3

from tidegate import Context


def book_order(ctx: Context) -> None:
    try:
        order = ctx.trigger.json()["order"]
    except (ValueError, KeyError, TypeError):
        # Raising would stop the flow, and no fix could turn this delivery into an order.
        ctx.warn('Ignored: the body is not JSON with an "order"')
        return

    db = sqlite3.connect("orders.sqlite")
    ctx.on_commit(db.commit)
    ctx.on_commit(db.close)
    ctx.on_rollback(db.close)

    db.execute("CREATE TABLE IF NOT EXISTS orders (trigger_id PRIMARY KEY, number, currency)")
    # After a crash a cycle can run again, with the same trigger id.
    db.execute(
        "INSERT OR IGNORE INTO orders VALUES (?, ?, ?)",
        (ctx.trigger.id, str(order), ctx.variables["currency"]),
    )
    ctx.log(f"Booked order {order}")
