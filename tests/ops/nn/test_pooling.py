"""Pooling, unpooling, upsampling and LRN: edge cases, the paths against each other, and PyTorch."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm
from renomlike.cuda.lowering import fusion

from ...helpers import assert_close
from ..cases.pool import channels_last, normalised, pooled, regions_pooled

layouts = pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["nchw", "nhwc"])


def both_ways(op, array, dy=None):
    x = rm.Variable(array)
    y = op(x)
    dy = np.random.default_rng(0).standard_normal(y.shape) if dy is None else dy
    return y.as_ndarray(), rm.to_value(y.grad(dy).get(x))


@st.composite
def images_and_windows(draw):
    kernel = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    stride = [draw(st.integers(1, 4)) for _ in kernel]
    padding = [draw(st.integers(0, k // 2)) for k in kernel]
    x = np.random.default_rng(0).integers(
        -3, 3, (2, 2, *[k + draw(st.integers(0, 4)) for k in kernel])
    )
    return x.astype(float), (tuple(kernel), tuple(stride), tuple(padding), draw(st.booleans()))


@given(images_and_windows())
def test_max_pooling_and_its_ties_match_pytorch(float64, drawn):
    torch = pytest.importorskip("torch")
    array, (kernel, stride, padding, ceil_mode) = drawn
    x, peer = torch.tensor(array, requires_grad=True), f"max_pool{len(kernel)}d"
    y, indices = getattr(torch.nn.functional, peer)(x, kernel, stride, padding, 1, ceil_mode, True)
    dy = np.random.randn(*y.shape)
    y.backward(torch.tensor(dy))
    ours = both_ways(lambda x: rm.max_poolnd(x, *drawn[1]), array, dy)
    assert_close(ours[0], y.detach().numpy(), 0)
    assert_close(ours[1], x.grad.numpy(), 1e-12)
    np.testing.assert_array_equal(rm.pool_indices(rm.max_poolnd(array, *drawn[1])), indices)


@given(images_and_windows())
def test_average_unpooling_is_the_adjoint_of_the_average(float64, drawn):
    x, window = drawn
    y = rm.average_poolnd(x, *window)
    assert_close(y, pooled("average", x, *window), 1e-12)
    other = np.random.randn(*y.shape)
    assert_close(np.sum(rm.average_unpoolnd(other, y) * x), np.sum(y * other), 1e-12)


@pytest.mark.parametrize(
    "mode, align_corners", [("nearest", None), ("linear", False), ("linear", True)]
)
def test_upsampling_matches_pytorch(float64, mode, align_corners):
    torch = pytest.importorskip("torch")
    x, size = np.random.randn(2, 3, 4, 1, 6), (9, 3, 4)
    peer = mode.replace("linear", "trilinear")
    y = torch.nn.functional.interpolate(torch.tensor(x), size, None, peer, align_corners)
    assert_close(rm.upsample(x, None, size, mode, align_corners), y.numpy(), 1e-12)


@layouts
def test_padding_never_wins(device, layout):
    """F7."""
    y, dx = both_ways(lambda x: rm.max_pool2d(layout(x), 3, padding=1), [[[[-7]]]], 1)
    assert (y.item(), dx.item()) == (-7, 1)
    y, dx = both_ways(
        lambda x: rm.max_pool2d(layout(x), 3, 2, 1), np.full((1, 2, 2, 2), -np.inf), 1
    )
    assert y.ravel().tolist() == [-np.inf] * 2
    assert dx[0, 0].tolist() == [[1, 0], [0, 0]]
    lowest = np.full((1, 2, 4, 4), np.finfo(np.float32).min)
    assert_close(rm.max_pool2d(layout(lowest), 3, 2, 1), lowest[..., :2, :2], 0)


@layouts
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)])
def test_the_first_of_equal_values_wins(device, layout, window):
    image = np.random.randint(0, 2, (2, 4, 6, 6)).astype(float)
    falling = image - np.arange(36).reshape(6, 6) / 100
    with rm.cuda.disable_cuda():
        expected = both_ways(lambda x: rm.max_pool2d(x, *window), falling)[1]
    assert_close(both_ways(lambda x: rm.max_pool2d(layout(x), *window), image)[1], expected)


@layouts
def test_nan_reaches_its_own_window_only(device, layout):
    image = np.arange(16.0).reshape(1, 2, 2, 4)
    image[0, 0, 0, 1] = np.nan
    y = rm.max_pool2d(layout(image), 2, 2).as_ndarray()
    np.testing.assert_array_equal(y.ravel(), [np.nan, 7, 13, 15])


def test_an_infinite_gradient_stays_at_the_maximum(device):
    _, dx = both_ways(lambda x: rm.max_poolnd(x, 2, 2), [[[1, 2, 4, 3]]], [[[np.inf, 1]]])
    assert dx.ravel().tolist() == [0, np.inf, 1, 0]


def test_l2_pooling_of_zeros_passes_no_gradient(device):
    _, dx = both_ways(lambda x: rm.l2_poolnd(x, 2, 2), [[[3, 4, 0, 0]]], 1)
    assert_close(dx, np.array([[[0.6, 0.8, 0, 0]]]))


def test_a_view_of_every_other_column_pools_as_a_copy_does(device):
    image = np.random.randn(2, 3, 4, 8)
    y, dx = both_ways(lambda x: rm.max_pool2d(x[..., ::2], 2), image)
    expected = both_ways(lambda x: rm.max_pool2d(x, 2), image[..., ::2].copy())
    assert_close(y, expected[0], 0)
    assert_close(dx[..., ::2], expected[1])


@pytest.mark.parametrize(
    "shape, window",
    [((1, 2, 18, 17), (17, 1, 0)), ((1, 4, 9, 9), (4, 4, 0)), ((1, 2, 3, 2, 3, 4), (2, 1, 1))],
    ids=["289 taps", "wide stride", "four axes"],
)
def test_unusual_windows(device, shape, window):
    image = np.random.randn(*shape)
    image[0, 0].flat[-1] = 9
    y, dx = both_ways(lambda x: rm.max_poolnd(channels_last(x), *window), image, 1)
    assert_close(y, pooled("max", image, *window))
    assert_close(np.sum(dx * image), y.sum())


def test_each_rank_has_working_layers_and_roi_pooling_scales(device):
    """F8."""
    line, cube = np.random.randn(2, 3, 7), np.random.randn(1, 2, 4, 4, 4)
    assert_close(rm.MaxPoolNd(2)(line), pooled("max", line, 2))
    assert_close(rm.AveragePoolNd(2)(line), pooled("average", line, 2))
    assert_close(rm.MaxPool3d()(cube), pooled("max", cube, 3))
    assert_close(rm.AveragePool3d()(cube), pooled("average", cube, 3))
    image, rois = np.arange(36.0).reshape(1, 1, 6, 6), [[0, 0, 0, 10, 14]]
    assert rm.roi_pool2d(image, rois, 1, 1, 0.25).item() == image[0, 0, 4, 2]


def test_regions_may_be_nodes_or_absent(device):
    image, rois = np.random.randn(2, 3, 5, 5), [[1, 0, 1, 3, 4]]
    y = rm.roi_pool2d(image, rm.Node(rois) * 1, 2, 2, 1)
    assert_close(y, regions_pooled(image, rois, 2, 2, 1))
    y, dx = both_ways(lambda x: rm.roi_pool2d(x, np.zeros((0, 5))), image)
    assert y.shape == (0, 3, 7, 7)
    assert_close(dx, np.zeros(image.shape))


def test_unpooling_needs_no_graph(device):
    """F9."""
    image = np.array([[[[1.0, 2], [4, 3]]]])
    top = rm.Sequential([rm.MaxPool2d(2)])(image)
    image[...] = 0
    assert rm.max_unpool2d(top * 2, top).tolist() == [[[[0, 0], [8, 0]]]]
    mean = rm.average_pool2d(image + 4, 2)
    for y in (rm.AverageUnPool2d()(mean * 2, mean), rm.AverageUnPool2d()(mean * 2)):
        assert y.tolist() == [[[[2, 2], [2, 2]]]]


def test_average_unpooling_follows_the_history(device):
    hidden = rm.relu(rm.average_pool2d(rm.Variable(np.ones((1, 1, 4, 4))), 2, 2))
    rm.average_pool2d(np.ones((1, 1, 6, 6)), 3, 3)
    assert rm.average_unpool2d(hidden).shape == (1, 1, 4, 4)


@pytest.mark.parametrize("shape", [(2, 5, 500), (2, 8, 17, 18), (2, 3, 9, 10, 11)])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1, True)])
def test_numba_gives_the_same_bits(shape, window):
    pytest.importorskip("numba")
    image = np.random.choice([-np.inf, -1, 0, 1, np.nan], shape, p=[0.6, 0.1, 0.1, 0.1, 0.1])
    compiled = both_ways(lambda x: rm.max_poolnd(x, *window), image)
    with rm.config.using(use_numba=False):
        np.testing.assert_equal(compiled, both_ways(lambda x: rm.max_poolnd(x, *window), image))


def test_sizes_may_be_lists_or_arrays():
    image = np.random.randn(1, 2, 4, 5)
    assert_close(
        rm.max_pool2d(image, [2, 3], np.array([2, 1])), pooled("max", image, (2, 3), (2, 1))
    )


def test_results_are_channels_last():
    image = np.zeros((2, 3, 4, 4))
    for y in (rm.max_pool2d(image), rm.average_pool2d(image), rm.upsample(image)):
        assert rm.to_value(y).transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.gpu
def test_the_handle_pools_and_normalises_nodes(gpu):
    image = np.random.randn(2, 4, 5, 5)
    x = rm.Node(image)
    with rm.cuda.cudnn_handler() as handle:
        for op, forward, backward, settings in [
            (rm.max_pool2d, handle.pooling_forward, handle.pooling_backward, (2, 2)),
            (rm.lrn, handle.lrn_forward, handle.lrn_backward, (3, 1, 0.5)),
        ]:
            y = forward(x, *settings)
            dx = backward(x, y, np.ones(y.shape, np.float32), *settings)
            expected = both_ways(lambda x, op=op, settings=settings: op(x, *settings), image, 1)
            assert_close(y.new_array(), expected[0])
            assert_close(dx.new_array(), expected[1])
        with pytest.raises(ValueError, match="cannot pool"):
            handle.pooling_forward(x, 9)
        with pytest.raises(ValueError, match="n from 1 to 15"):
            handle.lrn_forward(x, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [rm.MaxPool2d(3, stride=2), rm.Lrn(a=0.3)], ids=["pool", "lrn"])
def test_bias_and_relu_are_read_without_being_written(gpu, op):
    rm.config.set(use_cudnn=False)
    image, bias = np.random.randn(2, 16, 7, 7), np.random.randn(1, 16, 1, 1)
    x = rm.Variable(image)
    hidden = rm.relu(channels_last(x) + bias)
    dx = op(hidden).grad(1).get(x)
    assert fusion.is_waiting(hidden._device)
    with rm.cuda.disable_cuda():
        assert_close(dx, both_ways(lambda x: op(rm.relu(x + bias)), image, 1)[1])


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_a_padded_average_of_stride_one_is_its_own_adjoint(device, use_cudnn):
    rm.config.set(use_cudnn=use_cudnn)
    image = np.random.randn(2, 8, 5, 7)
    y, dx = both_ways(lambda x: rm.average_pool2d(channels_last(x), 3, 1, 1), image, image)
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
    expected = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).mean((4, 5))
    assert_close(y, expected)
    assert_close(dx, expected)


@pytest.mark.parametrize("channels, n", [(5, 5), (192, 5), (20, 11), (6, 1), (7, 7)])
def test_lrn_across_warp_and_pack_boundaries(device, channels, n):
    image = np.random.randn(2, channels, 5, 4)
    y, dx = both_ways(lambda x: rm.lrn(channels_last(x), n, a=0.3), image)
    assert_close(y, normalised(image, n, a=0.3))
    with rm.cuda.disable_cuda():
        assert_close(dx, both_ways(lambda x: rm.lrn(x, n, a=0.3), image)[1])


def test_max_pooling_does_not_keep_its_input():
    hidden = rm.Variable(np.ones((4, 8, 32, 32))) + 1
    values, y = weakref.ref(hidden._host), rm.max_pool2d(hidden)
    del hidden
    gc.collect()
    assert values() is None
    assert y.attrs.get_names()


@pytest.mark.parametrize(
    "window",
    [
        ((9, 8), (5, 7), (4, 0), False),
        ((9, 50), (9, 45), (0, 5), True),
        ((1, 60), (2, 1), (0, 0), False),
    ],
)
def test_large_windows(float64, window):
    x = np.random.randn(2, 3, 9, 60)
    expected = pooled("average", x, *window)
    dy = np.random.randn(*expected.shape)
    y, dx = both_ways(lambda x: rm.average_poolnd(x, *window), x, dy)
    assert_close(y, expected, 1e-12)
    assert_close(np.sum(dx * x), np.sum(y * dy), 1e-12)


def test_the_average_of_a_large_window_does_not_drift():
    y = rm.average_pool2d(np.full((1, 1, 150, 150), 200.3), 150)
    assert y.dtype == np.float32 and abs(y.item() - 200.3) < 1e-4
