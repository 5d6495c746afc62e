"""Which plugins and backends exist, and which backend the user has asked for."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pluggy

from qruntime._dispatch import hooks
from qruntime._dispatch.interface import API_VERSION, Backend, Layout, Unavailable
from qruntime._errors import BackendError
from qruntime._quant.packed import CANONICAL


@dataclass(frozen=True)
class BackendStatus:
    """One line of `list_backends`."""

    name: str
    available: bool
    reason: str | None
    device_type: str | None
    note: str


class _ThreadChoice(threading.local):
    backend: Backend | None = None


class _Discovery:
    """Finds the plugins once, whichever threads ask."""

    def __init__(self) -> None:
        self.backends: dict[str, Backend | Unavailable] | None = None
        self.plugins: list[tuple[str, pluggy.HookRelay]] = []
        self.reset_lock()

    def reset_lock(self) -> None:
        self.lock = threading.RLock()
        self.is_running = False

    def run(self) -> dict[str, Backend | Unavailable]:
        with self.lock:
            if self.is_running:
                raise BackendError("a plugin may not run ops or list backends while it is being loaded")
            if self.backends is None:
                try:
                    self.is_running = True
                    self.plugins, self.backends = _load_plugins()
                finally:
                    self.is_running = False
            return self.backends


LAYOUTS: dict[str, Layout] = {}
thread_choice = _ThreadChoice()
_discovery = _Discovery()
if hasattr(os, "register_at_fork"):  # The thread that held the lock does not exist in a forked child.
    os.register_at_fork(after_in_child=_discovery.reset_lock)


def _add_layouts(backend: Backend) -> None:
    """Native code trusts a layout's name, so none may come to mean another arrangement."""
    for layout in backend.layouts:
        if layout.name == CANONICAL or type(LAYOUTS.get(layout.name, layout)) is not type(layout):
            raise BackendError(f"the layout name {layout.name!r} of the backend {backend.name!r} is already taken")
    LAYOUTS.update((layout.name, layout) for layout in backend.layouts)


def _version_mismatch(backend: Backend) -> str | None:
    if backend.api_version == API_VERSION:
        return None
    return f"it was written for plugin API version {backend.api_version}, and this qruntime has version {API_VERSION}"


def _manager_of(name: str, plugin: Any) -> pluggy.PluginManager:
    """Each plugin has a manager of its own, so that a misspelt or failing hook is blamed on the plugin that has it."""
    manager = pluggy.PluginManager("qruntime")
    manager.add_hookspecs(hooks)
    manager.register(plugin, name)
    return manager


def _ask_for_backend(manager: pluggy.PluginManager, plugin: Any) -> Backend | Unavailable | None:
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise TypeError("the plugin has no function qruntime_backend or qruntime_reader marked with @hookimpl")
    answer = next(iter(manager.hook.qruntime_backend()), None)
    if not isinstance(answer, Backend | Unavailable | None):
        raise TypeError(f"qruntime_backend() returned {type(answer).__name__}, not a Backend or Unavailable")
    if isinstance(answer, Backend) and (mismatch := _version_mismatch(answer)):
        return Unavailable(answer.name, mismatch)
    return answer


def _load_plugins() -> tuple[list[tuple[str, pluggy.HookRelay]], dict[str, Backend | Unavailable]]:
    from importlib.metadata import entry_points

    plugins = []
    found: dict[str, Backend | Unavailable] = {}
    # Ours come first, so that a stranger's plugin cannot take a built-in name.
    points = sorted(entry_points(group="qruntime"), key=lambda p: (getattr(p.dist, "name", "") != "qruntime", p.name))
    for point in points:
        try:
            manager = _manager_of(point.name, plugin := point.load())
            plugins.append((point.name, manager.hook))
            answer = _ask_for_backend(manager, plugin)
            if answer is not None and answer.name in found:
                raise ValueError(f"another plugin already provides the backend {answer.name!r}")
            if isinstance(answer, Backend):
                _add_layouts(answer)
        except (Exception, SystemExit) as error:  # A broken plugin must break nothing else.
            name = f"{point.name} ({point.value})" if point.name in found else point.name
            answer = Unavailable(name, f"{type(error).__name__}: {error}")
        if answer is not None:
            found[answer.name] = answer
    return plugins, found


def installed_backends() -> dict[str, Backend | Unavailable]:
    """What each plugin answered, by name. The plugins are loaded on first use."""
    return _discovery.run() if _discovery.backends is None else _discovery.backends


def installed_plugins() -> list[tuple[str, pluggy.HookRelay]]:
    """The name and the hooks of each plugin that could be imported. `list_backends` reports the others."""
    installed_backends()
    return _discovery.plugins


def list_backends() -> list[BackendStatus]:
    """Every installed backend, with whether it can run here and, if not, why."""
    return [
        BackendStatus(b.name, isinstance(b, Backend), getattr(b, "reason", None), b.device_type, b.note)
        for b in installed_backends().values()
    ]


def get_backend(name: str) -> Backend:
    """The installed backend of this name. Raises BackendError if there is none, or it cannot run here."""
    if not isinstance(name, str):
        raise TypeError(f"a backend's name is a string, got {type(name).__name__}")
    backends = installed_backends()
    backend = backends.get(name)
    if backend is None:
        raise BackendError(f"there is no backend named {name!r}; installed: {', '.join(backends) or 'none'}")
    if isinstance(backend, Unavailable):
        raise BackendError(f"the backend {name!r} is not available: {backend.reason}")
    return backend


def environment_choice() -> Backend | None:
    name = os.environ.get("QRUNTIME_BACKEND", "").strip()
    try:
        return get_backend(name) if name else None
    except BackendError as error:
        raise BackendError(f"QRUNTIME_BACKEND: {error}") from None


@contextlib.contextmanager
def use_backend(name: str | Backend) -> Iterator[None]:
    """Run this thread's calls on one backend; where it declines, they raise BackendError.

    A Backend object serves as well as a name, and need not be installed.
    """
    backend = name if isinstance(name, Backend) else get_backend(name)
    if installed_backends().get(backend.name) is not backend:
        if mismatch := _version_mismatch(backend):
            raise BackendError(f"the backend {backend.name!r} is not available: {mismatch}")
        _add_layouts(backend)
    previous, thread_choice.backend = thread_choice.backend, backend
    try:
        yield
    finally:
        thread_choice.backend = previous
