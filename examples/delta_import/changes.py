"""Imports the files in `inbox/` that changed within this run's window."""

from pathlib import Path

from tidegate import Context


def import_window(ctx: Context) -> None:
    # A failed run does not move prop_lastruntime, so the next window covers its time too.
    since, until = ctx.props["prop_lastruntime"], ctx.props["prop_actualruntime"]
    changed = [
        path
        for path in sorted(Path("inbox").glob("*"))
        if since.timestamp() < path.stat().st_mtime <= until.timestamp()
    ]
    for path in changed:
        ctx.log(f"Importing {path.name}")
    ctx.log(f"{len(changed)} changed from {since.isoformat()} to {until.isoformat()}")
