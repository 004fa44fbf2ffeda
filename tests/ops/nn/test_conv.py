"""Convolution beyond its rows in the table: random windows, layers, and each GPU method."""

import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import renomlike as rm
from renomlike.base import layout
from renomlike.base.dtypes import FLOAT32, bfloat16
from renomlike.cpu import conv as conv_cpu
from renomlike.cpu import jit, unfold
from renomlike.cuda import runtime
from renomlike.cuda.conv import direct, methods
from renomlike.cuda.cudnn import backend, convolution
from renomlike.cuda.cudnn.passes import Passes
from renomlike.cuda.lowering import fusion
from renomlike.cuda.runtime import autotune, replay
from renomlike.layers.conv_utils import col2im, im2col, out_size
from renomlike.ops.nn.conv import _conv_geometry

from ...helpers import assert_close
from ..cases.conv import slow_conv, slow_deconv

randn = np.random.standard_normal


def check_bilinear(op, ref, x, w, tol=1e-10):
    """The value, and both gradients: for a bilinear f, <dx, u> is <dy, f(u, w)>."""
    vx, vw = rm.Variable(x), rm.Variable(w)
    y = op(vx, vw)
    assert_close(y, ref(x, w), tol)
    dy, u, v = randn(y.shape), randn(x.shape), randn(w.shape)
    grads = y.grad(dy)
    assert_close(np.sum(rm.to_value(grads.get(vx)) * u), np.sum(dy * ref(u, w)), tol * 10)
    assert_close(np.sum(rm.to_value(grads.get(vw)) * v), np.sum(dy * ref(x, v)), tol * 10)


@st.composite
def problems(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    inputs, outputs = draw(st.sampled_from([1, 2, 5])), draw(st.sampled_from([1, 4, 9]))
    size, kernel = each(1, 7 - rank), each(1, 3)
    how = dict(stride=each(1, 3), padding=each(0, 3), dilation=each(1, 2), groups=groups)
    how["flip"] = draw(st.booleans())
    if draw(st.booleans()):
        how["stride"] = (1,) * rank
    return (3, inputs * groups, *size), (outputs * groups, inputs, *kernel), how


@pytest.mark.parametrize(("kernel", "stride"), [((20,), (8,)), ((5, 17), (2, 9)), ((3,), (11,))])
def test_long_strides(float64, kernel, stride):
    ops = (functools.partial(f, stride=stride, padding=1) for f in (rm.deconv, slow_deconv))
    check_bilinear(*ops, randn((2, 3, *[4] * len(kernel))), randn((3, 2, *kernel)))


@pytest.mark.parametrize("channels", [1, 20])
def test_a_kernel_that_spans_an_axis_multiplies_no_padding(float64, monkeypatch, channels):
    x, w = randn((2, channels, 6, 40)), randn((24, channels, 3, 40))
    monkeypatch.setattr(jit, "_WORTHWHILE", 0)
    with mock.patch.object(unfold, "_scatter", wraps=unfold._scatter) as by_patches:
        check_bilinear(rm.conv, slow_conv, x, w)
    assert by_patches.called


@settings(max_examples=80)
@given(problems(), st.sampled_from([1, 2000, 1 << 22]), st.booleans())
def test_random_windows_in_blocks_of_any_size(float64, monkeypatch, problem, block, compiles):
    monkeypatch.setattr(jit, "_WORTHWHILE", 0 if compiles else 4096)
    monkeypatch.setattr(unfold, "_BLOCK_BYTES", block)
    x, w, how = problem
    room = np.add(x[2:], np.multiply(2, how["padding"]))
    assume(np.all(room > np.multiply(how["dilation"], np.subtract(w[2:], 1))))
    x, w = randn(x), randn(w)
    check_bilinear(*(functools.partial(f, **how) for f in (rm.conv, slow_conv)), x, w)
    y, how = slow_conv(x, w, **how), dict(how, output_size=x.shape[2:])
    check_bilinear(*(functools.partial(f, **how) for f in (rm.deconv, slow_deconv)), y, w)


def test_four_spatial_axes(device, float64):
    ops = (functools.partial(f, stride=(1, 2, 1, 1)) for f in (rm.conv, slow_conv))
    check_bilinear(*ops, randn((2, 2, 3, 4, 2, 3)), randn((3, 2, 2, 2, 1, 2)))


@pytest.mark.parametrize(
    ("layer", "name", "flipped", "rank"),
    [
        (rm.Conv1d, "conv1d", False, 1),
        (rm.Conv2d, "conv2d", True, 2),
        (rm.ConvNd, "conv2d", False, 2),
        (rm.Conv3d, "conv3d", False, 3),
        (rm.Deconv2d, "conv_transpose2d", True, 2),
        (rm.DeconvNd, "conv_transpose3d", True, 3),
    ],
)
def test_layers_agree_with_pytorch(layer, name, flipped, rank, float64):
    """F4 and F8: padding and a stride remainder count, in values and in all gradients."""
    torch = pytest.importorskip("torch")
    model, x = layer(4, filter=3, padding=1, stride=2), rm.Variable(randn((2, 3, *[6] * rank)))
    with model.train():
        y = model(x)
    dy, ours = randn(y.shape), (x, model.params.w, model.params.b)
    tx, tw, tb = theirs = [torch.tensor(v.as_ndarray(), requires_grad=True) for v in ours]
    kernel = tw.flip(list(range(2, rank + 2))) if flipped else tw
    ty = getattr(torch.nn.functional, name)(tx, kernel, tb.ravel(), stride=2, padding=1)
    ty.backward(torch.tensor(dy))
    grads = y.grad(dy)
    assert_close(y, ty.detach().numpy(), 1e-12)
    for variable, tensor in zip(ours, theirs, strict=True):
        assert_close(grads.get(variable), tensor.grad.numpy(), 1e-12)


def test_attributes_are_read_when_they_are_needed():
    layer = rm.Conv2d(4)
    assert (layer._kernel, layer._stride, layer._padding) == ((3, 3), (1, 1), (0, 0))
    layer._channel, layer._kernel = 5, (1, 2)
    assert layer(np.ones((1, 2, 6, 6))).shape == (1, 5, 6, 5)
    layer._stride, layer._padding, layer._dilation = 2, [1, 0], np.array([1, 3])
    assert layer(np.ones((1, 2, 6, 6))).shape == (1, 5, 4, 2)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: rm.Conv2d(0), "channel must be"),
        (lambda: rm.Conv2d(filter=(3, 3, 3)), "filter is"),
        (lambda: rm.ConvNd(stride=1.5), "stride is"),
        (lambda: rm.Deconv2d(padding=-1), "padding is"),
        (lambda: rm.GroupConv2d(6, groups=4), "4 groups"),
        (lambda: rm.GroupConv2d(6, groups=2)(np.ones((1, 3, 4, 4))), "input channels is 3"),
        (lambda: rm.Conv2d()(np.ones((8, 28, 28))), r"x\[:, None\]"),
    ],
)
def test_bad_layers_are_refused(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()


def test_an_empty_batch_gives_zero_gradients(device):
    layer = rm.Conv2d(3)
    with layer.train():
        y = layer(np.ones((0, 2, 4, 4)))
    grads = rm.sum(y).grad()
    assert y.shape == (0, 3, 2, 2)
    for weight in layer.params.values():
        assert_close(grads.get(weight), np.zeros(weight.shape), 0)


def test_im2col_gives_conv2d_and_col2im_is_its_adjoint(float64):
    x, w, window = randn((2, 3, 7, 6)), randn((4, 3, 3, 2)), ((2, 1), (1, 2), (1, 2))
    col = im2col(x, out_size(x.shape[2:], (3, 2), *window), (3, 2), *window)
    assert_close(np.einsum("ncijhw,ocij->nohw", col, w), slow_conv(x, w, None, *window, flip=True))
    other = randn(col.shape)
    assert_close(np.sum(col2im(other, x.shape[2:], *window) * x), np.sum(col * other))


def check_pass(method, result, geometry, dtype, tol, source=np.float32):
    """A GPU method against the CPU, given a row-major image whose cast is still pending."""
    x, w, y = (randn(shape).astype(dtype).astype(np.float32) for shape in geometry[:3])
    operands, expected = {
        "y": ((x, w), conv_cpu.correlate(x, geometry, w)[0]),
        "x": ((y, w), conv_cpu.transpose(y, geometry, w)[0]),
        "w": ((x, y), conv_cpu.correlate(x, geometry, dy=y)[1]),
    }[result]
    actual = method(*(fusion.cast(runtime.upload(a.astype(source)), dtype) for a in operands))
    assert layout.is_dense(actual, layout.channels_last(actual.ndim))
    assert_close(runtime.download(actual), expected, tol)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "w", "stride", "padding", "count"),
    [
        ((2, 3, 13, 12), (8, 3, 7, 7), 2, 3, 2),
        ((2, 3, 7, 6), (8, 3, 5, 5), 1, 1, 2),
        ((2, 1, 6, 5), (8, 1, 3, 3), 1, 1, 1),
        ((2, 16, 5, 4), (8, 16, 1, 1), 2, 0, 1),
    ],
)
def test_every_recast_gives_the_same_passes(gpu, x, w, stride, padding, count):
    geometry, dtype = _conv_geometry("conv", x, w, 1, stride, padding), bfloat16()
    recasts = list(methods.promising(geometry, dtype))
    assert len(recasts) == count
    with rm.cuda.cudnn_handler() as handle:
        for recast in recasts:
            for result in "yxw":
                inner = functools.partial(handle._convolve, result, recast.inner)
                method = functools.partial(recast.run, result, inner)
                check_pass(method, result, geometry, dtype, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "w", "low"), [((5, 3, 19, 18), (12, 3, 3, 3), False), ((2, 1, 9, 9), (32, 1, 3, 3), True)]
)
def test_the_direct_kernels(gpu, x, w, low):
    geometry = _conv_geometry("conv", x, w, 1, 1, 1)
    dtype, tol = (bfloat16(), 1e-2) if low else (FLOAT32, 1e-5)
    for result in "yw":
        assert direct.applies(result, geometry, dtype)
        method = functools.partial(direct.run, result, geometry)
        check_pass(method, result, geometry, dtype, tol, np.float32 if low else np.float64)


@pytest.mark.gpu
@pytest.mark.parametrize("w", [(8, 4, 3, 3), (8, 4, 1, 1)])
def test_timing_the_candidates_leaves_the_right_result(gpu, monkeypatch, w):
    monkeypatch.setattr(convolution, "_WORTH_RIVALS", 0)
    rm.config.set(autotune=True)
    check_bilinear(rm.conv, slow_conv, randn((2, 4, 5, 5)), randn(w), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["conv", "deconv"])
@pytest.mark.parametrize(("stride", "rival"), [(1, 0), (2, 0), (2, -2)])
def test_our_own_methods_are_replayed_on_new_values(gpu, monkeypatch, op, stride, rival):
    """A product, and a recast onto cuDNN and onto a product, each made to win the timing."""

    def choose(self, result, geometry, a, b, compiled):
        method = list(self._rivals(result, geometry, a.dtype).values())[rival]
        yield method

    monkeypatch.setattr(convolution.ConvolutionCalls, "_choices", choose)
    handle, graphs = rm.cuda.cudnn_handler(), replay._replays().graphs
    monkeypatch.setitem(vars(handle), "_methods", {})
    replay.forget()  # Earlier tests may have used up the credit for recording.
    ours, reference = {"conv": (rm.conv, slow_conv), "deconv": (rm.deconv, slow_deconv)}[op]
    pair = [functools.partial(function, stride=stride) for function in (ours, reference)]
    for _ in range(6):
        check_bilinear(*pair, randn((2, 40, 5, 5)), randn((40, 40, 1, 1)), 1e-4)
    assert {type(method) for method in handle._methods.values()} == {Passes}
    assert any(graphs.values())


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_patches_may_win_the_timing(gpu, monkeypatch, groups):
    monkeypatch.setattr(autotune, "recall", lambda problem: "patches")
    monkeypatch.setitem(vars(rm.cuda.cudnn_handler()), "_methods", {})
    monkeypatch.setattr(backend.api, "cudnnBackendExecute", None)
    pair = [functools.partial(f, stride=2, groups=groups) for f in (rm.conv, slow_conv)]
    for _ in range(3):
        check_bilinear(*pair, randn((2, 6, 9, 7)), randn((12, 6 // groups, 3, 3)), 1e-4)


@pytest.mark.gpu
def test_without_cudnn_a_small_workspace_splits_the_batch(gpu, float64):
    rm.config.set(use_cudnn=False, workspace_limit=2 * 2 * 9 * 4 * 8)
    check_bilinear(rm.conv, slow_conv, randn((3, 2, 4, 4)), randn((2, 2, 3, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [rm.Conv2d, rm.Deconv2d])
def test_all_three_passes_run_in_cudnn_with_no_copy_of_the_kernel(gpu, monkeypatch, layer):
    calls, execute = [], backend.api.cudnnBackendExecute
    monkeypatch.setattr(backend.api, "cudnnBackendExecute", lambda *a: calls.append(execute(*a)))
    model, x = layer(8), rm.Variable(randn((2, 8, 5, 5)))
    with model.train():
        grads = rm.sum(model(x)).grad()
    assert len(calls) == 3
    w = model.params.w
    for array in (w._device, grads._raw(w)):
        assert layout.is_dense(array[:, :, ::-1, ::-1], layout.channels_last(4))


@pytest.mark.gpu
def test_deterministic_mode_repeats_its_bits(gpu):
    rm.config.set(deterministic=True, tf32=None)
    x, w, dy = randn((8, 8, 16, 16)), rm.Variable(randn((8, 8, 3, 3))), randn((8, 8, 14, 14))
    first, second = (rm.conv(x, w).grad(dy).get(w).as_ndarray() for _ in range(2))
    np.testing.assert_array_equal(first, second)


@pytest.mark.gpu
def test_the_handle_serves_users(gpu):
    x, w, dy = randn((2, 4, 5, 5)), randn((6, 2, 3, 3)), randn((2, 6, 3, 3))
    vx, vw, how = rm.Variable(x), rm.Variable(w), dict(stride=2, padding=1)
    with rm.cuda.cudnn_handler() as handle:
        y = handle.convolution_forward(vx, vw, **how)
        dx = handle.convolution_backward_data(rm.Node(dy), vw, x.shape, **how)
        dw = handle.convolution_backward_filter(vx, rm.Node(dy), w.shape, **how)
        with pytest.raises(ValueError, match="dy is"):
            handle.convolution_backward_data(rm.Node(dy), vw, x.shape, padding=1)
        with pytest.raises(ValueError, match="do not fit"):
            handle.convolution_forward(vx, vw, stride=0)
    assert_close(y.new_array(), slow_conv(x, w, groups=2, **how))
    assert_close(dx.new_array(), slow_deconv(dy, w, groups=2, **how))
    assert_close(np.sum(dw.new_array() * w), np.sum(y.new_array() * dy), 1e-4)
