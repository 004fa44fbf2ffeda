"""Replacing a file so that a kill or a full disk leaves the old one whole."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | bytes | os.PathLike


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
    try:
        # A folder, since a temporary file would ignore the user's umask and be private for ever.
        with tempfile.TemporaryDirectory(".tmp", ".renomlike-", folder) as beside:
            temporary = os.path.join(beside, "new")
            with open(temporary, "x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if mode is not None:
                with contextlib.suppress(OSError):  # Not every file system has permissions.
                    os.chmod(temporary, mode)
            os.replace(temporary, target)
    except OSError as error:
        if error.errno and (error.filename is None or ".renomlike-" in str(error.filename)):
            raise OSError(error.errno, f"{error.strerror}; nothing was saved", target) from None
        raise
    _sync_folder(folder)
