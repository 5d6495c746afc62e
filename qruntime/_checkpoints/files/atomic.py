"""Replace some of a folder's files, all or none.

New files are written to `.qruntime-save/new`. Then a journal is written, the old files move to `.qruntime-save/old`,
the new ones take their places, and deleting the journal commits. Whoever finds a journal undoes the moves.
The folder itself stays where it is, so it may be a mount point or the working directory, and hold other files.
"""

import contextlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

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

        with FileLock(folder / f"{WORK}.lock"):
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


def _roll_back(folder: Path) -> None:
    """Undo an unfinished swap, if there is one, and clear up. Safe to interrupt and to repeat."""
    work = folder / WORK
    if (journal := work / "journal.json").exists():
        for name in json.loads(journal.read_bytes())["added"]:
            (folder / Path(name).name).unlink(missing_ok=True)
        for file in list((work / "old").iterdir()):
            _move(file, folder / file.name)
        _sync_folder(folder)
        journal.unlink()
    # Windows and NFS cannot delete a file that is mapped. Set aside, it is in no later save's way.
    with contextlib.suppress(OSError):
        for file in list((work / "old").iterdir()):
            file.rename(work / f"{uuid.uuid4().hex}.replaced")
    shutil.rmtree(work, ignore_errors=True)


def recover(folder: Path) -> None:
    """Bring back the previous checkpoint, if a process died while it was swapping files."""
    if (folder / WORK / "journal.json").exists():
        try:
            with _locked(folder):
                _roll_back(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(
                f"{folder}: a save was interrupted, and the files in {WORK}/old cannot be moved back: {error}"
            ) from error


def _swap(folder: Path, is_obsolete: Callable[[str], bool]) -> None:
    work = folder / WORK
    new = {file.name: file for file in sorted((work / "new").iterdir())}
    old = {file.name: file for file in folder.iterdir() if is_obsolete(file.name)}
    old |= {name: folder / name for name in new if os.path.lexists(folder / name)}  # Perhaps in another letter case.
    if folders := [file for file in old.values() if file.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder, and is in the way of the checkpoint")
    (draft := work / "draft.json").write_text(json.dumps({"added": sorted(new.keys() - old.keys())}))
    for file in (*new.values(), draft):
        _sync_file(file)
    _move(draft, work / "journal.json")
    _sync_folder(work)
    # All of the old files leave first, so that no other program ever finds a mixture.
    for name, file in old.items():
        _move(file, work / "old" / name)
    for name, file in new.items():
        _move(file, folder / name)
    _sync_folder(folder)
    (work / "journal.json").unlink()
    _sync_folder(work)


@contextlib.contextmanager
def staged(folder: Path, is_obsolete: Callable[[str], bool]) -> Iterator[Path]:
    """Give an empty folder to write to. On success its files replace their namesakes, and the obsolete ones go."""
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
