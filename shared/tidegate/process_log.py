"""What Tidegate's own processes say on standard error."""

import logging
import sys

import structlog


def configure(service: str) -> None:
    logging.basicConfig(level=logging.WARNING, format=f"{service}: %(name)s: %(message)s")
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%Y-%m-%dT%H:%M:%SZ"),
            lambda _logger, _method, record: {**record, "service": service},
            # The default formatter prints local variables, which may hold secrets.
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
