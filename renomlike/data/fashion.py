"""Finding Fashion-MNIST, and downloading it when asked."""

import gzip
import os
import zlib
from pathlib import Path
from typing import Any

from .idx import Images, read_mnist

_MIRROR = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")
_TIMEOUT = 30
# The length and SHA-256 of each file's contents, because mirrors compress them differently.
_FILES = {
    "train-images-idx3-ubyte": (
        47_040_016,
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    "train-labels-idx1-ubyte": (
        60_008,
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    "t10k-images-idx3-ubyte": (
        7_840_016,
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    "t10k-labels-idx1-ubyte": (
        10_008,
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
}


def _download(mirror: str, name: str, folder: Path) -> None:
    import pooch  # Slow to import, and rarely needed.

    (length, digest), url = _FILES[name], f"{mirror.rstrip('/')}/{name}.gz"

    def fetch_unpacked(url: str, output: str, client: Any) -> None:
        pooch.HTTPDownloader(timeout=_TIMEOUT)(url, output, client)
        try:
            with gzip.open(output) as file:
                contents = file.read(length + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(error) from None
        Path(output).write_bytes(contents)

    try:
        pooch.retrieve(url, digest, name, folder, downloader=fetch_unpacked)
    except ValueError:
        raise ValueError(
            f"fashion_mnist: {url} does not match its checksum and was not kept; try again, or "
            "pass another mirror"
        ) from None
    except OSError as error:
        raise ConnectionError(
            f"fashion_mnist: cannot download {url} ({error}); check the connection, pass another "
            f"mirror, or put the four files in {folder}"
        ) from None


def _is_complete(folder: Path) -> bool:
    return all(any((folder / (name + end)).is_file() for end in ("", ".gz")) for name in _FILES)


def _is_readable(folder: Path) -> bool:
    try:
        return bool(read_mnist(folder))
    except (FileNotFoundError, ValueError):
        return False


def fashion_mnist(
    folder: str | os.PathLike[str] | None = None, download: bool = False, mirror: str = _MIRROR
) -> tuple[Images, Images]:
    """Zalando's Fashion-MNIST: 60,000 and 10,000 labelled 28 x 28 pictures of clothing.

    Args:
        folder: Where its four files are. The default is the environment variable
            ``RENOMLIKE_FASHION_MNIST`` or, without that, the folder of Debian's
            ``dataset-fashion-mnist`` and then ``~/.cache/renomlike/fashion-mnist``.
        download: Fetch the files that are missing or damaged, 30 MB in all. Each is checked
            against its SHA-256 before it is kept. Nothing else uses the network.
        mirror: The URL under which the gzipped files lie.

    Returns:
        ``(x, labels)`` for training, then for testing, as from `read_mnist`.

    Raises:
        FileNotFoundError: The files are not there, and ``download`` is False.

    Example:
        >>> (x, labels), (test_x, test_labels) = rm.fashion_mnist(download=True)  # doctest: +SKIP
    """
    folder = folder or os.environ.get("RENOMLIKE_FASHION_MNIST")
    if not folder and _is_complete(_DEBIAN):
        return read_mnist(_DEBIAN)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "renomlike", "fashion-mnist")
    path = Path(folder or cache).expanduser()
    if download and not _is_readable(path):
        for name in _FILES:
            _download(mirror, name, path)
    if not _is_complete(path):
        raise FileNotFoundError(
            f"fashion_mnist: {path} does not hold the four files; pass download=True, give their "
            "folder, or install Debian's dataset-fashion-mnist"
        )
    return read_mnist(path)
