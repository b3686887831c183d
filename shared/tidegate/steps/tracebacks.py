"""Describes what a step has raised, for its log and its trigger's error."""

import asyncio
import traceback
from collections.abc import Callable
from pathlib import Path

from tidegate.steps.errors import StepFailed

_OWN_FOLDERS = (str(Path(__file__).parent), str(Path(asyncio.__file__).parent))


def summarise(failure: BaseException, log: Callable[[str], None], caller: str) -> str:
    """Logs the traceback without the leading frames of Tidegate and of `caller`'s folder."""
    if isinstance(failure, StepFailed):
        return str(failure)
    frames, own = failure.__traceback__, (*_OWN_FOLDERS, str(Path(caller).parent))
    while frames and frames.tb_frame.f_code.co_filename.startswith(own):
        frames = frames.tb_next
    log("".join(traceback.format_exception(None, failure, frames)).rstrip())
    if isinstance(failure, SyntaxError):
        return f"{type(failure).__name__}: {failure}"
    return traceback.format_exception_only(failure)[0].strip()
