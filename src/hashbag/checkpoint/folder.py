"""Keeps a folder's savers apart, spares what its readers need, and removes what its saves have left behind.

A saver locks the journal, and notes there the prefixes of the parts that it may leave unused: its own, and
those that it may replace. Only parts with a noted prefix are ever deleted, and the journal goes with them.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from hashbag.checkpoint import manifest, parts
from hashbag.checkpoint.errors import CheckpointError
from hashbag.checkpoint.records import Manifest, Part
from hashbag.files import sync

JOURNAL = ".hashbag-saving"
_NOTE = re.compile(r"^[0-9a-f]{16}$", re.MULTILINE)
_TEMPORARY = re.compile(rf"\.{re.escape(manifest.NAME)}\.[0-9a-f]{{16}}\.tmp")
_NOT_SHARED = "all ranks must be given one folder, on a shared file system"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Saving:
    """One save's hold on a folder, from `begin` to `end`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.prefix = secrets.token_hex(8)
        self._journal: int | None = None

    def begin(self) -> None:
        _make(self.folder)
        manifest.read_bytes(self.folder)  # refuses a foreign one before anything is touched
        self._journal = _lock_journal(self.folder)
        if os.fstat(self._journal).st_size:
            self._sweep()
        prefixes = sorted({part[1] for part in self._in_use()} | {self.prefix})
        with open(self._journal, "a", closefd=False) as file:
            file.write("".join(f"\n{prefix}\n" for prefix in prefixes))
        os.fsync(self._journal)
        sync(self.folder)

    def commit(self, contents: Manifest) -> None:
        sync(self.folder)  # the parts' names
        manifest.write(self.folder, contents)

    def end(self, stragglers: bool = False) -> None:
        """What it cannot remove, or what `stragglers` may yet write, is left to the next save."""
        if self._journal is None:
            return
        try:
            with contextlib.suppress(OSError, CheckpointError):
                if self._sweep() and not stragglers:
                    (self.folder / JOURNAL).unlink()
        finally:
            journal, self._journal = self._journal, None
            _release(journal)

    def _in_use(self) -> list[re.Match[str]]:
        """By the text alone, so that a damaged manifest's parts count too."""
        return list(parts.NAME.finditer((manifest.read_bytes(self.folder) or b"").decode("latin-1")))

    def _sweep(self) -> bool:
        """Returns false if the folder has a reader, who may be at an older checkpoint."""
        noted = _noted(self.folder)
        used = {part[0] for part in self._in_use()}
        with _locked(self.folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as alone:
            if not alone:
                return False
        # A reader who comes now gets the present manifest, which must be durable before older parts go.
        sync(self.folder)
        for name in os.listdir(self.folder):
            part = parts.NAME.fullmatch(name)
            if (part and part[1] in noted and name not in used) or _TEMPORARY.fullmatch(name):
                (self.folder / name).unlink(missing_ok=True)
        return True


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Manifest]:
    """No save removes the manifest's parts while the block runs."""
    with _locked(folder, fcntl.LOCK_SH) if folder.is_dir() else contextlib.nullcontext():
        contents = manifest.read(folder)
        for part in contents.parts():
            parts.check_present(folder, part)
        yield contents


def check_saving(folder: Path, prefix: str) -> None:
    """Raises unless this process sees, at `folder`, the save that has begun with this prefix."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if prefix in _noted(folder):
            return
    raise CheckpointError(f"{folder} is not the folder in which the save has begun; {_NOT_SHARED}")


def check_shared(folder: Path, needed: Iterable[Part]) -> None:
    """For the other ranks, once rank 0 has found all parts."""
    try:
        for part in needed:
            parts.check_present(folder, part)
    except CheckpointError as error:
        raise CheckpointError(f"{error}, though rank 0 has it; {_NOT_SHARED}") from None


def _noted(folder: Path) -> set[str]:
    with parts.open_plain(folder / JOURNAL) as file:
        return set(_NOTE.findall(file.read().decode("latin-1")))


def _make(folder: Path) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    if not new and not folder.is_dir():
        raise CheckpointError(f"a checkpoint is a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)


def _lock_journal(folder: Path) -> int:
    path = folder / JOURNAL
    while True:
        journal = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666)
        try:
            if not _lock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB):
                warnings.warn(f"waiting for another save or compaction in {folder} to end", stacklevel=1)
                _lock(journal, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):  # its last holder removes it
                if os.path.samestat(os.fstat(journal), path.lstat()):
                    return journal
        except BaseException:
            _release(journal)
            raise
        _release(journal)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield _lock(descriptor, how)
    finally:
        _release(descriptor)


def _lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return True


def _release(descriptor: int) -> None:
    try:
        _lock(descriptor, fcntl.LOCK_UN)  # closing is not enough once the process has forked
    finally:
        os.close(descriptor)
