"""Sets up the log lines that Tidegate's own processes write to standard error."""

import contextlib
import logging
import os
import sys
from typing import Any

import structlog


class _StderrLogger:
    def msg(self, line: str) -> None:
        # A log on a full disk must not end the process that is trying to report just that.
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    info = warning = error = critical = exception = msg


def configure(service: str) -> None:
    common: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        lambda _logger, _method, record: {**record, "service": service},
        # Tracebacks are plain text, since richer ones show local variables, which may hold secrets.
        structlog.processors.format_exc_info,
    ]
    render: Any = structlog.processors.JSONRenderer()
    if os.environ.get("TIDEGATE_LOG_FORMAT") != "json":
        colors, plain = sys.stderr.isatty(), structlog.dev.plain_traceback
        render = structlog.dev.ConsoleRenderer(colors=colors, exception_formatter=plain)
    libraries = logging.StreamHandler()
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(render, foreign_pre_chain=common))
    logging.basicConfig(level=logging.WARNING, handlers=[libraries])
    structlog.configure(
        processors=[*common, render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _StderrLogger(),
    )


def printable(text: str) -> str:
    """Escapes what a step's text could do to a terminal, or to the lines of a log."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
