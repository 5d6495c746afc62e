"""Which backends exist, and which one the user has asked for."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pluggy

from qruntime._dispatch import hooks
from qruntime._dispatch.interface import API_VERSION, Backend, Layout, Unavailable
from qruntime._errors import BackendError


@dataclass(frozen=True)
class BackendStatus:
    """One line of `list_backends`."""

    name: str
    available: bool
    reason: str | None
    device_type: str | None
    note: str


@dataclass
class Registry:
    plugins: pluggy.PluginManager
    backends: dict[str, Backend | Unavailable] = field(default_factory=dict)

    def add(self, name: str, plugin: Any) -> None:
        """Register one plugin module, and ask it for its backend."""
        # Tried alone first, so that a misspelt hook is blamed on the plugin that has it.
        alone = _plugin_manager()
        alone.register(plugin, name)
        alone.check_pending()
        for answer in alone.hook.qruntime_backend():
            if not isinstance(answer, Backend | Unavailable):
                raise TypeError(f"qruntime_backend() returned {type(answer).__name__}, not a Backend or Unavailable")
            if isinstance(answer, Backend) and answer.api_version != API_VERSION:
                versions = f"version {answer.api_version}, and this qruntime has version {API_VERSION}"
                answer = Unavailable(answer.name, f"it was written for plugin API {versions}")
            if answer.name in self.backends:
                raise ValueError(f"another plugin already provides the backend {answer.name!r}")
            self.backends[answer.name] = answer
            if isinstance(answer, Backend):
                LAYOUTS.update((layout.name, layout) for layout in answer.layouts)
        self.plugins.register(plugin, name)


class _ThreadChoice(threading.local):
    backend: Backend | None = None


LAYOUTS: dict[str, Layout] = {}
thread_choice = _ThreadChoice()
_discovery_lock = threading.RLock()
_registry: Registry | None = None


def _plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("qruntime")
    manager.add_hookspecs(hooks)
    return manager


def _discover() -> Registry:
    from importlib.metadata import entry_points

    found = Registry(_plugin_manager())
    # Ours come first, so that a stranger's plugin cannot take a built-in name.
    points = sorted(entry_points(group="qruntime"), key=lambda p: (getattr(p.dist, "name", "") != "qruntime", p.name))
    for point in points:
        try:
            found.add(point.name, point.load())
        except (Exception, SystemExit) as error:  # A broken plugin must break nothing else.
            name = f"{point.name} ({point.value})" if point.name in found.backends else point.name
            found.backends[name] = Unavailable(name, f"{type(error).__name__}: {error}")
    return found


def registry() -> Registry:
    """The installed plugins, discovered on first use."""
    global _registry
    if _registry is None:
        with _discovery_lock:
            _registry = _registry or _discover()
    return _registry


def list_backends() -> list[BackendStatus]:
    """Every installed backend, with whether it can run here and, if not, why."""
    return [
        BackendStatus(b.name, isinstance(b, Backend), getattr(b, "reason", None), b.device_type, b.note)
        for b in registry().backends.values()
    ]


def get_backend(name: str) -> Backend:
    """The installed backend of this name. Raises BackendError if there is none, or it cannot run here."""
    backends = registry().backends
    backend = backends.get(name)
    if backend is None:
        raise BackendError(f"there is no backend named {name!r}; installed: {', '.join(backends) or 'none'}")
    if isinstance(backend, Unavailable):
        raise BackendError(f"the backend {name!r} is not available: {backend.reason}")
    return backend


def environment_choice() -> Backend | None:
    name = os.environ.get("QRUNTIME_BACKEND", "").strip()
    return get_backend(name) if name else None


@contextlib.contextmanager
def use_backend(name: str | Backend) -> Iterator[None]:
    """Run this thread's calls on one backend; where it declines, they raise BackendError.

    A Backend object serves as well as a name, and need not be installed.
    """
    backend = name if isinstance(name, Backend) else get_backend(name)
    LAYOUTS.update((layout.name, layout) for layout in backend.layouts)
    previous, thread_choice.backend = thread_choice.backend, backend
    try:
        yield
    finally:
        thread_choice.backend = previous
