"""The hooks that a plugin may implement. Plugins are modules named in the entry-point group `qruntime`."""

from typing import TYPE_CHECKING

import pluggy

from qruntime._dispatch.interface import Backend, Unavailable

if TYPE_CHECKING:
    from qruntime._checkpoints.entries import Reader
    from qruntime._checkpoints.source import Source

hookspec = pluggy.HookspecMarker("qruntime")
hookimpl = pluggy.HookimplMarker("qruntime")


@hookspec
def qruntime_backend() -> Backend | Unavailable | None:
    """Describe this plugin's backend, or say why it cannot run here. Import no vendor library yet."""


@hookspec(firstresult=True)
def qruntime_reader(source: "Source") -> "Reader | None":
    """The reader for this checkpoint, or None if it is not this plugin's. Asked before the built-in readers."""
