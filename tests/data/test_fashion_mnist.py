"""Finding Fashion-MNIST, and downloading a tiny stand-in from a server that the test starts."""

import gzip
import hashlib
import http.server
import struct
import threading
import types

import pytest

import renomlike as rm
from renomlike.data import fashion

PUBLISHED, DEBIAN = dict(fashion._FILES), fashion._DEBIAN
LABELS = "train-labels-idx1-ubyte.gz"


def idx(*shape):
    count = shape[0] * (4 if len(shape) == 3 else 1)
    return (
        bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + bytes(range(count))
    )


@pytest.fixture
def site(monkeypatch, tmp_path):
    contents = {name: idx(3, 2, 2) if "images" in name else idx(3) for name in PUBLISHED}
    sums = {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items()}
    monkeypatch.setattr(fashion, "_FILES", sums)
    monkeypatch.setattr(fashion, "_DEBIAN", tmp_path / "debian")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("RENOMLIKE_FASHION_MNIST", raising=False)
    files, asked = {f"{name}.gz": gzip.compress(data) for name, data in contents.items()}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path[1:])
            self.send_response(200 if asked[-1] in files else 404)
            self.end_headers()
            self.wfile.write(files.get(asked[-1], b""))

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield types.SimpleNamespace(
            load=lambda *args, **how: rm.fashion_mnist(
                *args, mirror=f"http://127.0.0.1:{server.server_port}/", **how
            ),
            files=files,
            asked=asked,
            cache=tmp_path / "renomlike/fashion-mnist",
        )
        server.shutdown()


def test_nothing_is_downloaded_unless_asked(site):
    with pytest.raises(FileNotFoundError, match="download=True"):
        site.load()
    assert site.asked == []
    assert not site.cache.exists()


def test_a_download_is_kept_and_only_a_damaged_file_is_fetched_again(site):
    (x, labels), _ = site.load(download=True)
    assert (x.shape, labels.tolist(), len(site.asked)) == ((3, 1, 2, 2), [0, 1, 2], 4)
    assert site.load()[1][1].tolist() == [0, 1, 2]
    (site.cache / LABELS.removesuffix(".gz")).write_bytes(b"broken")
    assert site.load(download=True)[0][1].tolist() == [0, 1, 2]
    assert site.asked[4:] == [LABELS]


def test_packed_files_that_are_there_are_not_fetched_again(site, tmp_path):
    for name, packed in site.files.items():
        (tmp_path / name).write_bytes(packed)
    assert site.load(tmp_path, download=True)[0][1].tolist() == [0, 1, 2]
    assert site.asked == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda packed: packed[:-9],
        lambda packed: b"<html>Please sign in</html>",
        lambda packed: gzip.compress(gzip.decompress(packed)[:-1] + b"\x09"),
        lambda packed: gzip.compress(gzip.decompress(packed) + bytes(10**6)),
    ],
    ids=["cut", "page", "changed", "longer"],
)
def test_a_wrong_file_is_not_kept(site, spoil):
    site.files[LABELS] = spoil(site.files[LABELS])
    with pytest.raises(ValueError, match="checksum"):
        site.load(download=True)
    assert [path.name for path in site.cache.iterdir()] == ["train-images-idx3-ubyte"]


def test_a_failed_request_names_the_way_out(site):
    del site.files[LABELS]
    with pytest.raises(ConnectionError, match="404.*another mirror"):
        site.load(download=True)


def test_the_argument_comes_before_the_environment_and_that_before_debian(
    site, tmp_path, monkeypatch
):
    site.load(tmp_path / "debian", download=True)
    assert len(site.load()[0][0]) == 3
    monkeypatch.setenv("RENOMLIKE_FASHION_MNIST", str(tmp_path / "elsewhere"))
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        site.load()
    assert len(site.load(tmp_path / "debian")[0][0]) == 3


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_checksums_are_those_of_the_real_data(name):
    contents = gzip.decompress((DEBIAN / f"{name}.gz").read_bytes())
    assert (len(contents), hashlib.sha256(contents).hexdigest()) == PUBLISHED[name]
