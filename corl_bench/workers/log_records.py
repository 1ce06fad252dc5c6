"""Gives a worker its parent's `logging` configuration, and passes its records to the parent's handlers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from logging.handlers import QueueHandler
from typing import Any, NamedTuple

SendRecord = Callable[[dict[str, Any]], None]


class _LoggerState(NamedTuple):
    level: int = logging.NOTSET
    propagate: bool = True
    disabled: bool = False
    has_handlers: bool = False


@dataclass(frozen=True)
class LoggingConfig:
    """The state of a process's loggers."""

    disabled_level: int
    states: dict[str, _LoggerState]

    @classmethod
    def capture(cls) -> LoggingConfig:
        """Return this process's. A logger of a subclass is left out, since its library must be the one to create it."""
        manager = logging.root.manager
        loggers = [logger for logger in list(manager.loggerDict.values()) if type(logger) is logging.Logger]
        states = {
            logger.name: _LoggerState(logger.level, logger.propagate, logger.disabled, bool(_list_handlers(logger)))
            for logger in [logging.root, *loggers]
        }
        changed_states = {name: state for name, state in states.items() if state != _LoggerState() or name == "root"}
        return cls(manager.disable, changed_states)

    def apply(self, send_record: SendRecord) -> None:
        """Configure this process's loggers, and pass `send_record` the argument of each `handle_record` call."""
        logging.disable(self.disabled_level)
        for name, state in self.states.items():
            logger = logging.getLogger(name)
            logger.propagate, logger.disabled = state.propagate, state.disabled
            if logger.level != state.level:  # This call visits every logger.
                logger.setLevel(state.level)
            if state.has_handlers:
                logger.addHandler(_ForwardingHandler(logger, send_record))


class _ForwardingHandler(QueueHandler):
    """Stands for the handlers that the parent has on `logger`."""

    def __init__(self, logger: logging.Logger, send_record: SendRecord) -> None:
        logging.Handler.__init__(self)
        self._logger, self._send_record = logger, send_record

    def enqueue(self, record: logging.LogRecord) -> None:
        destinations = [_get_destination(handler) for handler in self._logger.handlers if handler is not self]
        self._send_record({"logger": self._logger.name, "record": vars(record), "written_to": destinations})


def handle_record(event: dict[str, Any]) -> None:
    """Pass a worker's record to this process's handlers, except those that the worker's own imports created again."""
    record = logging.makeLogRecord(event["record"])
    for handler in _list_handlers(logging.getLogger(event["logger"])):
        if record.levelno >= handler.level and _get_destination(handler) not in event["written_to"]:
            handler.handle(record)


def _list_handlers(logger: logging.Logger) -> list[logging.Handler]:
    """A handler whose class comes from the logger's own package is internal to it, such as PyTorch's tracing."""
    return [
        handler
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
        and (logger.name == "__main__" or type(handler).__module__.split(".")[0] != logger.name.split(".")[0])
    ]


def _get_destination(handler: logging.Handler) -> str:
    return f"{type(handler).__qualname__} {getattr(handler, 'baseFilename', '')}"
