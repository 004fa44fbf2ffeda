"""Replacing a file so that a kill or a full disk leaves the old one whole."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | bytes | os.PathLike


def _open_unnamed(folder: str) -> int | None:
    """A file that vanishes with the process, so that a kill leaves no litter. Linux only."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def _give_name(descriptor: int, name: str) -> None:
    # Python follows the link, as it must here, only when it is given a folder's descriptor.
    folder = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), name, src_dir_fd=folder)
    except OSError:  # Some sandboxes refuse; the contents can still be copied.
        with open(name, "xb") as copy, open(descriptor, "rb", closefd=False) as source:
            source.seek(0)
            while block := source.read(1 << 24):
                copy.write(block)
            copy.flush()
            os.fsync(copy.fileno())
    finally:
        os.close(folder)


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _old_mode(target: str) -> int | None:
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "not a regular file, so nothing can be saved there", target)
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    return stat.S_IMODE(mode)


@contextlib.contextmanager
def writing(path: FilePath) -> Iterator[BinaryIO]:
    """A new binary file that takes the place of ``path`` if the block ends without an error.

    A symbolic link is written through, and the old file's permissions are kept.
    """
    target = os.path.realpath(os.fsdecode(path))
    folder, mode = os.path.dirname(target), _old_mode(target)
    temporary = os.path.join(folder, f".renomlike-{secrets.token_hex(8)}.tmp")
    try:
        unnamed = _open_unnamed(folder)
        with open(temporary, "x+b") if unnamed is None else open(unnamed, "r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                _give_name(unnamed, temporary)
        if mode is not None:
            with contextlib.suppress(OSError):  # Not every file system has permissions.
                os.chmod(temporary, mode)
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            raise OSError(error.errno, f"{error.strerror}; nothing was saved", target) from None
        raise
    _sync_folder(folder)
