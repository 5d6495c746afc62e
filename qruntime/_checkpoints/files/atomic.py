"""Replace some of a folder's files, all or none.

New files are written to `.qruntime-save/new`. Then a journal is written, the old files move to `.qruntime-save/old`,
the new ones take their places, and deleting the journal commits. A save that finds a journal undoes the moves, and a
load reads the old files where they lie. Entries are only ever renamed, so a link is replaced and never followed.
The folder itself stays where it is, so it may be a mount point or the working directory, and hold other files.
"""

import atexit
import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from qruntime._checkpoints.files.text import read_json
from qruntime._errors import CheckpointError
from qruntime._model.interrupts import uninterrupted

WORK = ".qruntime-save"
# Windows will not move an open file, and virus scanners open every new one for a moment.
_SECONDS_BETWEEN_TRIES = (0.05, 0.15, 0.4, 1.0) if sys.platform == "win32" else ()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The lock dies with its process."""
    if sys.platform == "win32":  # It cannot lock a folder, so a file stands in.
        from filelock import FileLock

        if (lock := folder / f"{WORK}.lock").is_symlink():
            raise PermissionError(f"{lock} is a link; delete it")
        with FileLock(lock):
            yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _sync_file(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every file system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move(file: Path, target: Path) -> None:
    for pause in _SECONDS_BETWEEN_TRIES:
        try:
            return os.replace(file, target)
        except PermissionError:
            time.sleep(pause)
    return os.replace(file, target)


def _is_real_folder(path: Path) -> bool:
    """Neither a link nor one of Windows' junctions."""
    return path.is_dir() and path.resolve() == path.parent.resolve() / path.name


def _unfinished_swap(folder: Path) -> tuple[list[str], list[Path]] | None:
    """The names that it adds to the folder, and the old entries that it has moved away. No save of ours makes links."""
    work = folder / WORK
    if not ((work / "journal.json").is_file() and _is_real_folder(work) and _is_real_folder(work / "old")):
        return None
    added = (read_json(work / "journal.json") or {}).get("added")
    if not (isinstance(added, list) and all(isinstance(name, str) for name in added)):
        raise CheckpointError(f"{work}: the journal of an interrupted save is damaged; the previous files are in old")
    return [name for name in os.listdir(folder) if name in added and name != WORK], list((work / "old").iterdir())


def _set_aside(entry: Path, work: Path) -> None:
    _move(entry, work / f"{uuid.uuid4().hex}.replaced")


def _roll_back(folder: Path) -> None:
    """Undo an unfinished swap, if there is one, and clear up. Safe to interrupt and to repeat."""
    work = folder / WORK
    if not _is_real_folder(work):
        if os.path.lexists(work):
            work.unlink()
        return
    if swap := _unfinished_swap(folder):
        added, moved = swap
        for name in (*added, *(entry.name for entry in moved)):
            if os.path.lexists(folder / name):
                _set_aside(folder / name, work)
        for entry in moved:
            _move(entry, folder / entry.name)
        _sync_folder(folder)
        (work / "journal.json").unlink()
    # Windows and NFS cannot delete a file that is mapped. Set aside, it is in no later save's way.
    with contextlib.suppress(OSError):
        for entry in list((work / "old").iterdir()) if _is_real_folder(work / "old") else ():
            entry.rename(work / f"{uuid.uuid4().hex}.replaced")
    shutil.rmtree(work, ignore_errors=True)


def last_complete(path: Path) -> Path:
    """Where to read a checkpoint's folder or file. It is `path`, unless a process died while it was swapping files.

    Then the previous checkpoint lies in two places, and a temporary folder of links shows it whole.
    """
    folder = path if path.is_dir() else path.parent
    if not os.path.exists(folder / WORK / "journal.json"):
        return path
    try:
        with _locked(folder):  # A save that is still alive finishes first.
            if (swap := _unfinished_swap(folder)) is None:
                return path
            added, moved = swap
            entries = {entry.name: entry for entry in (*folder.iterdir(), *moved) if entry.name not in (WORK, *added)}
            view = Path(tempfile.mkdtemp(prefix="qruntime-"))
            atexit.register(shutil.rmtree, view, ignore_errors=True)
            for name, entry in entries.items():
                # A relative link that was moved still means a place beside the folder.
                (view / name).symlink_to((folder / entry.readlink() if entry.is_symlink() else entry).absolute())
    except OSError as error:
        cause = f"a save was interrupted ({error}); save there again, or move the files in {WORK}/old back"
        raise CheckpointError(f"{folder}: {cause}") from error
    return view / path.relative_to(folder)


def _swap(folder: Path, is_obsolete: Callable[[str], bool]) -> None:
    work = folder / WORK
    new = {entry.name: entry for entry in sorted((work / "new").iterdir())}
    old = {entry.name: entry for entry in folder.iterdir() if is_obsolete(entry.name)}
    old |= {name: folder / name for name in new if os.path.lexists(folder / name)}  # Perhaps in another letter case.
    if folders := [entry for name, entry in old.items() if _is_real_folder(entry) and not is_obsolete(name)]:
        raise IsADirectoryError(f"{folders[0]} is a folder, and is in the way of the checkpoint")
    (draft := work / "draft.json").write_text(json.dumps({"added": sorted(new.keys() - old.keys())}))
    for file in (*(work / "new").rglob("*"), draft):
        if file.is_file() and not file.is_symlink():
            _sync_file(file)
    _move(draft, work / "journal.json")
    _sync_folder(work)
    # All of the old files leave first, so that no other program ever finds a mixture.
    for name, entry in old.items():
        _move(entry, work / "old" / name)
    for name, entry in new.items():
        _move(entry, folder / name)
    _sync_folder(folder)
    (work / "journal.json").unlink()
    _sync_folder(work)


@contextlib.contextmanager
def staged(folder: Path, is_obsolete: Callable[[str], bool]) -> Iterator[Path]:
    """Give an empty folder to write to. On success its entries replace their namesakes, and the obsolete ones go.

    The block holds the folder's lock, so what it finds there is what will be replaced.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint is saved to a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(folder):
            _roll_back(folder)
            try:
                (folder / WORK / "new").mkdir(parents=True)
                (folder / WORK / "old").mkdir()
                yield folder / WORK / "new"
                _swap(folder, is_obsolete)
            finally:
                with uninterrupted():
                    _roll_back(folder)
    except BaseException as error:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(folder)  # A failed write does not say where.
        if sys.platform == "win32" and isinstance(error, PermissionError):
            error.add_note("Windows cannot replace a file that a program or a loaded model has open; save elsewhere.")
        raise
