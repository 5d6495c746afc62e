"""The hooks that a plugin may implement. Plugins are modules named in the entry-point group `qruntime`."""

from typing import Any

import pluggy

from qruntime._dispatch.interface import Backend, Unavailable

hookspec = pluggy.HookspecMarker("qruntime")
hookimpl = pluggy.HookimplMarker("qruntime")


@hookspec
def qruntime_backend() -> Backend | Unavailable | None:
    """Describe this plugin's backend, or say why it cannot run here. Import no vendor library yet."""


@hookspec(firstresult=True)
def qruntime_reader(source: Any) -> Any:
    """Given a `readers.Source`, its `readers.Reader`; None if it is not this plugin's. Asked before our own readers."""
