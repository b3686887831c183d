"""Passes what steps log on to their cycle's log, and leaves them free to set up logging."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from tidegate.model.events import Level


class _Handler(logging.Handler):
    def __init__(self, write: Callable[[Level, str], None]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        level: Level = "INFO"
        if record.levelno >= logging.WARNING:
            level = "ERROR" if record.levelno >= logging.ERROR else "WARNING"
        try:
            self._write(level, self.format(record))
        except Exception:
            self.handleError(record)


def install(write: Callable[[Level, str], None]) -> None:
    root, ours, plain = logging.root, _Handler(write), logging.basicConfig
    plain(level=logging.INFO, handlers=[ours], format="%(message)s")
    # At INFO, httpx logs each URL that a Python step requests, with any key in its query.
    logging.getLogger("httpx").setLevel(logging.WARNING)

    def basic_config(**options: Any) -> None:
        """The plain function would do nothing, because the root logger has our handler."""
        root.removeHandler(ours)
        try:
            if not root.handlers and options.keys() & {"filename", "handlers"}:
                root.setLevel(logging.WARNING)
            plain(**options)
        finally:
            # Ours stands in for one that writes to the terminal, or each line would come twice.
            for handler in list(root.handlers):
                if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
                    root.removeHandler(handler)
                    if "format" in options:
                        ours.setFormatter(handler.formatter)
            root.addHandler(ours)

    vars(logging)["basicConfig"] = basic_config
