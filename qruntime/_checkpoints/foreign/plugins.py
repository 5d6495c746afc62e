"""Readers that plugins add, through the hook `qruntime_reader`."""

import contextlib
import functools
import warnings
from importlib.metadata import entry_points

import pluggy

from qruntime._checkpoints.files.entries import Reader
from qruntime._checkpoints.files.source import Source
from qruntime._dispatch import hooks
from qruntime._errors import CheckpointError


@functools.cache
def _hooks() -> list[tuple[str, pluggy.HookCaller]]:
    """One for each plugin, so that a failure can be blamed on the plugin that has it."""
    found = []
    for point in sorted(entry_points(group="qruntime"), key=lambda point: point.name):
        manager = pluggy.PluginManager("qruntime")
        manager.add_hookspecs(hooks)
        with contextlib.suppress(Exception, SystemExit):  # `list_backends` reports the plugins that cannot be loaded.
            manager.register(point.load(), point.name)
            found.append((point.name, manager.hook.qruntime_reader))
    return found


def plugin_reader(source: Source) -> Reader | None:
    for name, hook in _hooks():
        try:
            reader: Reader | None = hook(source=source)
        except CheckpointError:
            raise
        except Exception as error:  # A broken plugin must break nothing else.
            warnings.warn(f"the plugin {name} failed to look at {source.path}: {error!r}", stacklevel=2)
            continue
        if reader is not None:
            return reader
    return None
