"""Structured logs on stderr: readable on a terminal, JSON lines anywhere else."""

import contextlib
import logging
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from gateway.model.screen import SCREEN


def configure_logs(level: str, log_format: str) -> None:
    threshold = logging.getLevelNamesMapping()[level.upper()]
    is_terminal = sys.stderr.isatty()
    renderer: Processor = structlog.processors.JSONRenderer()
    if log_format == "text" or (log_format == "auto" and is_terminal):
        # repr() keeps control characters in a value from reaching the terminal.
        renderer = structlog.dev.ConsoleRenderer(
            colors=is_terminal, repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        _screen,
    ]
    structlog.configure(
        processors=[*shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
        logger_factory=structlog.WriteLoggerFactory(_Stderr()),  # type: ignore[arg-type]
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=shared))
    # Libraries log whole frames and statements below this level.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)


def _screen(_logger: Any, _method: str, fields: EventDict) -> EventDict:
    """structlog's own fields start with an underscore, and are not shown."""
    return {key: value if key.startswith("_") else _masked(value) for key, value in fields.items()}


def _masked(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return SCREEN.mask(str(value))


class _Stderr:
    """A log on a full disk or a closed pipe must not take the service down with it."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.flush()
