"""What one process leaves on disk for the next. A cache that cannot be used only costs time."""

import atexit
import contextlib
import hashlib
import os
import shutil
import tempfile
import zlib
from pathlib import Path


def folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("RENOMLIKE_CACHE_DIR") or home / "renomlike")


class Journal:
    """Text by key, in a file of checksummed lines to which any number of processes append."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for line in path.read_bytes().split(b"\n"):
                checksum, _, entry = line.partition(b" ")
                if checksum == _checksum(entry):
                    key, _, value = entry.decode().partition("\t")
                    self._entries[key] = value

    def get(self, key: str) -> str | None:
        return self._entries.get(key)

    def put(self, key: str, value: str) -> None:
        self._entries[key] = value
        entry = f"{key}\t{value}".encode()
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                # The line break comes first, so that a torn line cannot spoil this one.
                file.write(b"\n%s %s" % (_checksum(entry), entry))


def digest(value: object) -> str:
    """A file name for a value whose ``repr`` is the same in every process."""
    return hashlib.blake2b(repr(value).encode(), digest_size=12).hexdigest()


def load(path: Path) -> bytes | None:
    """What `save` wrote, unless it is missing or damaged."""
    with contextlib.suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b" ")
        if checksum == _checksum(content):
            return content
    return None


def save(path: Path, content: bytes) -> None:
    """Writers that meet can only spoil the checksum."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"%s %s" % (_checksum(content), content))


def _checksum(entry: bytes) -> bytes:
    return b"%08x" % (zlib.crc32(entry) ^ 0xFFFFFFFF)


def make_kernel_cache_writable() -> None:
    """Before CuPy is imported: it keeps our compiled kernels, but raises if it cannot write them.

    A folder that is read-only is replaced by a temporary one, with links to what it holds.
    """
    usual = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
    except OSError:
        os.environ["CUPY_CACHE_DIR"] = spare = tempfile.mkdtemp(prefix="renomlike-kernels-")
        atexit.register(shutil.rmtree, spare, ignore_errors=True)
        with contextlib.suppress(OSError):
            for kernel in usual.iterdir():
                Path(spare, kernel.name).symlink_to(kernel.absolute())
