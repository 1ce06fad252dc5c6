"""Forwards Python's audit events, and raises the two kinds that it lacks: environment lookups and existence checks."""

import functools
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

AuditListener = Callable[[str, tuple[Any, ...], types.FrameType], None]
"""Receives an event's name, its arguments and the frame that caused it."""

_listeners: list[tuple[Collection[str], AuditListener]] = []


def _dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
    for events, listener in _listeners:
        if event in events:
            listener(event, arguments, sys._getframe(2 if event.startswith("corl_bench.") else 1))


class _AuditedEnviron(os._Environ[str]):
    def __getitem__(self, name: str) -> str:
        sys.audit("corl_bench.getenv", name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        names = list(super().__iter__())
        sys.audit("corl_bench.iterate_environ", names)
        return iter(names)


def _audit_existence_check(check: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(check)
    def audited_check(path: Any) -> bool:
        sys.audit("corl_bench.exists", path)
        return check(path)

    return audited_check


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_dispatch_event)  # Python cannot remove a hook, so it stays and does nothing between jobs.


@contextmanager
def forward_audit_events(events: Collection[str], listener: AuditListener) -> Iterator[None]:
    """Within this context, pass each of this process's `events` to `listener`."""
    _install_audit_hook()
    environ_class, checks = type(os.environ), {name: getattr(os.path, name) for name in ("exists", "isfile", "isdir")}
    os.environ.__class__ = _AuditedEnviron
    vars(os.path).update({name: _audit_existence_check(check) for name, check in checks.items()})
    _listeners.append((events, listener))
    try:
        yield
    finally:
        _listeners.remove((events, listener))
        os.environ.__class__ = environ_class
        vars(os.path).update(checks)
