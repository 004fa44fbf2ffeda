"""Memory shared with NumPy, CuPy and PyTorch."""

import gc
import types
import weakref

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.runtime import compiler, cupy

from ..helpers import assert_close

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def address(value):
    return value.__cuda_array_interface__["data"][0]


def test_numpy_gets_the_values_and_never_the_placeholder(device):
    y = rm.Node(X) * 2
    assert_close(np.from_dlpack(y, device="cpu"), 2 * X)
    assert_close(np.from_dlpack(y[:, ::-1], device="cpu"), 2 * X[:, ::-1])

    w = rm.Variable(X)
    rm.sum(w).grad().update()
    with rm.no_grad():
        assert_close(np.from_dlpack(w, device="cpu"), X - 1)


def test_history_is_not_dropped_silently(device):
    y = rm.Variable(X) * 2
    with pytest.raises(BufferError, match="no_grad"):
        np.from_dlpack(y)
    if device == "gpu":
        with pytest.raises(TypeError, match="no_grad"):
            address(y)
    else:
        assert not hasattr(y, "__cuda_array_interface__")


def test_host_memory_is_shared_read_only_unless_a_copy_is_asked_for():
    node = rm.Node(X)
    shared, copied = np.from_dlpack(node), np.from_dlpack(node, copy=True)
    assert np.shares_memory(shared, node) and not shared.flags.writeable
    assert not np.shares_memory(copied, node)
    assert not np.shares_memory(rm.from_dlpack(X, copy=True), X)
    assert np.shares_memory(rm.from_dlpack(X), X) and X.flags.writeable
    with pytest.raises(BufferError, match="allow a copy"):
        np.from_dlpack(rm.from_dlpack(X[::-1]), copy=False)


def test_complex_numbers_are_shared(device):
    z = X + 1j * X[::-1]
    node = rm.from_dlpack(+rm.Node(z))
    assert node.dtype.kind == "c"
    assert_close(node * node, z * z)


def test_pytorch_on_the_host():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X).T
    node = rm.from_dlpack(tensor)
    assert torch.from_dlpack(node).data_ptr() == tensor.data_ptr()
    assert_close(torch.from_dlpack(rm.from_dlpack(X[::-1])).numpy(), X[::-1])
    assert_close(torch.from_dlpack(node.__dlpack__()).numpy(), X.T)

    w = rm.Variable(np.ones((3, 2)))
    assert_close(rm.sum(node * w).grad().get(w), X.T)
    labels = rm.from_dlpack(torch.tensor([1, 0]))
    assert type(labels) is np.ndarray and labels.tolist() == [1, 0]


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(TypeError, match="list has neither"):
        rm.from_dlpack([1.0])
    with pytest.raises(BufferError, match=r"not \(2, 0\)"):
        rm.Node(X).__dlpack__(dl_device=(2, 0))


def test_a_tensor_on_another_makers_gpu_is_refused():
    class Metal:
        device = "mps:0"
        __dlpack__ = None

        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match="on mps:0, which is neither"):
        rm.from_dlpack(Metal())


@pytest.mark.gpu
def test_a_consumer_that_names_no_stream_gets_the_device_array(gpu):
    y = rm.Node(X) * 2

    class DefaultStream:
        __dlpack_device__ = staticmethod(y.__dlpack_device__)

        def __dlpack__(self, **wishes):
            return y.__dlpack__(stream=None, max_version=(1, 0))

    assert address(cupy.from_dlpack(DefaultStream())) == address(y)
    assert_close(np.from_dlpack(y, device="cpu"), 2 * X)


@pytest.mark.gpu
def test_cupy_both_ways_without_a_copy(gpu):
    y = rm.Node(X) * 2
    for value in (y, y.get_gpu()):
        for array in (cupy.from_dlpack(value), cupy.asarray(value)):
            assert address(array) == address(y)
            assert_close(array.get(), 2 * X)

    class InterfaceOnly:
        array = cupy.asarray(X)
        __cuda_array_interface__ = array.__cuda_array_interface__

    for source in (InterfaceOnly.array, InterfaceOnly()):
        node = rm.from_dlpack(source)
        assert address(node) == address(source)
        assert_close(node + 1, X + 1)
    assert address(rm.from_dlpack(InterfaceOnly.array, copy=True)) != address(node)

    labels = rm.from_dlpack(cupy.asarray(np.array([2, 0])))
    assert_close(rm.smce(y, labels), rm.smce(y, np.array([2, 0])))


@pytest.mark.gpu
def test_lent_memory_outlives_release(gpu):
    y = rm.Node(X) * 2
    array = cupy.asarray(y)
    y.release_gpu()
    gc.collect()
    others = [(rm.Node(X) * 0).get_gpu() for _ in range(4)]
    assert address(array) not in map(address, others)
    assert_close(array.get(), 2 * X)


@pytest.mark.gpu
def test_a_flipped_kernel_is_lent_with_plain_strides(gpu):
    layer = rm.Conv2d(2, input_size=(2, 3, 3))
    w = layer.params.w
    layer(np.ones((1, 2, 3, 3)))
    for _ in range(2):
        w.copy_from(w.as_ndarray() + 1)
        for array in (cupy.from_dlpack(w), cupy.asarray(w)):
            assert min(array.strides) > 0
            assert_close(array.get(), w)


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.mark.gpu
def test_pytorch_on_the_gpu(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(X, device="cuda") * 2
        node = rm.from_dlpack(tensor)
        y = node + 1
        assert address(node) == tensor.data_ptr()
        for back in (torch.from_dlpack(y), torch.as_tensor(y, device="cuda")):
            assert back.data_ptr() == address(y)
            assert_close(back.cpu().numpy(), 2 * X + 1)


def keep_the_device_busy():
    compiler.get("delay.cu", "delay", compiler.define(T="float", V=1))((1,), (1,), (10**9,))


@pytest.mark.gpu
def test_a_dropped_tensor_is_not_reused_before_it_is_read(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        for wait in (lambda: None, keep_the_device_busy):  # Compiling would hide the race.
            wait()
            node = rm.from_dlpack(torch.full((1000,), 1.0, device="cuda"), copy=True)
            torch.full((1000,), 2.0, device="cuda")
            assert_close(node, np.ones(1000))


@pytest.mark.gpu
def test_a_borrowed_view_goes_back_once_it_has_been_read(gpu):
    class Lender(types.SimpleNamespace):
        pass

    array = cupy.asarray(X)[::-1, ::2]
    lender = Lender(__cuda_array_interface__=array.__cuda_array_interface__)
    alive, node = weakref.ref(lender), rm.from_dlpack(lender)
    keep_the_device_busy()
    y = (node + 1).get_gpu()
    del lender, node
    assert_close(y.new_array(), X[::-1, ::2] + 1)
    rm.cuda.release_mem_pool()
    assert alive() is None
