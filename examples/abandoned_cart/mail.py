"""Stands in for a mail service: it writes each mail to the trigger's log."""

from tidegate import Context


def send(ctx: Context, to: str, subject: str) -> str:
    ctx.log(f"Mail to {to}: {subject}")
    return subject
