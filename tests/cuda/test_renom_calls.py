"""Users' own ops on ReNom's descriptors and cu* calls, against the built-in ops."""

import numpy as np
import pytest

import renomlike as rm
from renomlike import cuda as cu
from renomlike.compat.paths import MODULES

from ..helpers import assert_close
from ..test_docs import ROOT, script_of

on_gpu = pytest.mark.gpu
randn = np.random.randn


class UsersOp(rm.Node):
    """The four hooks round two cuDNN passes. On the CPU it is the built-in op."""

    def __new__(cls, *inputs):
        node = cls.calc_value(*inputs)
        for position, value in enumerate(inputs):
            setattr(node.attrs, f"_input{position}", value)
        return node

    @property
    def inputs(self):
        return [value for value in self.attrs.get_attrs() if isinstance(value, rm.Node)]

    @classmethod
    def _oper_cpu(cls, *inputs):
        return cls._create_node(cls.built_in(*inputs))

    def _backward_cpu(self, context, dy, **kwargs):
        raise AssertionError("these tests differentiate on the GPU")

    @classmethod
    def _oper_gpu(cls, *inputs):
        with cu.cudnn_handler() as handle:
            return cls.forward(handle, *inputs)

    def _backward_gpu(self, context, dy, **kwargs):
        gradients = [rm.get_gpu(value).empty_like_me() for value in self.inputs]
        with cu.cudnn_handler() as handle:
            self.backward_into(handle, dy, *self.inputs, *gradients)
        for value, gradient in zip(self.inputs, gradients, strict=True):
            value._update_diff(context, gradient, **kwargs)


def descriptors(w):
    conv = cu.ConvolutionDescriptor((1, 0), (2, 1), (1, 2), rm.precision)
    return conv, cu.createFilterDescriptor(w.shape, rm.precision)


class Conv(UsersOp):
    shapes = (2, 4, 7, 8), (6, 4, 3, 2), (1, 6, 1, 1)
    built_in = staticmethod(lambda *inputs: rm.conv(*inputs, (2, 1), (1, 0), (1, 2), flip=True))

    @classmethod
    def forward(cls, handle, x, w, b):
        y = rm.GPUValue(shape=(2, 6, 4, 6))
        cu.cuConvolutionForward(handle, *descriptors(w), x, rm.get_gpu(w), y)
        cu.cu_add_bias(b, y)
        return cls._create_node(y)

    def backward_into(self, handle, dy, x, w, b, dx, dw, db):
        cu.cuConvolutionBackward(handle, *descriptors(w), x, w, dy, dw, db, dx)


class Deconv(UsersOp):
    shapes = (2, 6, 4, 6), (6, 4, 3, 2), (1, 4, 1, 1)
    built_in = staticmethod(lambda *inputs: rm.deconv(*inputs, (2, 1), (1, 0), (1, 2), flip=True))

    @classmethod
    def forward(cls, handle, x, w, b):
        y = rm.GPUValue(shape=(2, 4, 7, 8))
        cu.cuConvolutionBackwardData(handle, *descriptors(w), w, x, y)
        cu.cu_add_bias(b, y)
        return cls._create_node(y)

    def backward_into(self, handle, dy, x, w, b, dx, dw, db):
        cu.cuConvolutionForward(handle, *descriptors(w), dy, w, dx)
        cu.cuConvolutionBackwardFilter(handle, *descriptors(w), dy, x, dw)
        cu.cuConvolutionBackwardBias(handle, dy, db)


class MaxPool(UsersOp):
    shapes, window = [(2, 3, 7, 6)], cu.createPoolingDescriptor((3, 2), (1, 0), (2, 2), 0)
    built_in = staticmethod(lambda x: rm.max_pool2d(x, (3, 2), 2, (1, 0)))

    @classmethod
    def forward(cls, handle, x):
        y = rm.GPUValue(shape=(2, 3, 4, 3))
        cu.cuPoolingForward(handle, cls.window, x, y)
        return cls._create_node(y)

    def backward_into(self, handle, dy, x, dx):
        cu.cuPoolingBackward(handle, self.window, x, self, dy, dx)


class AveragePool(MaxPool):
    window = cu.createPoolingDescriptor([3, 2], np.array([1, 0]), 2, pool_mode=1)
    built_in = staticmethod(lambda x: rm.average_pool2d(x, (3, 2), 2, (1, 0)))


class Lrn(UsersOp):
    shapes, settings = [(2, 6, 3, 4)], cu.LRNDescriptor(3, 0.2, 0.75, 2)
    built_in = staticmethod(rm.Lrn(3, 2, 0.2, 0.75))

    @classmethod
    def forward(cls, handle, x):
        y = rm.get_gpu(x).empty_like_me()
        cu.cuLocalResponseNormalizationForward(handle, cls.settings, x, y)
        return cls._create_node(y)

    def backward_into(self, handle, dy, x, dx):
        cu.cuLocalResponseNormalizationBackward(handle, self.settings, x, self, dx, dy)


class Softmax(UsersOp):
    shapes, mode, built_in = [(2, 5, 3)], 1, staticmethod(rm.softmax)

    @classmethod
    def forward(cls, handle, x):
        y = rm.get_gpu(x).empty_like_me()
        cu.cuSoftmaxForward(handle, x, y, mode=cls.mode)
        return cls._create_node(y)

    def backward_into(self, handle, dy, x, dx):
        cu.cuSoftmaxBackward(handle, self, dy, dx, mode=self.mode)


class SampleSoftmax(Softmax):
    mode, built_in = 0, staticmethod(lambda x: rm.softmax(x.reshape(2, 15)).reshape(x.shape))


class BatchNorm(UsersOp):
    shapes, mode = [(4, 3, 2, 5), (1, 3, 1, 1), (1, 3, 1, 1)], 1

    @classmethod
    def built_in(cls, x, w, b):
        layer = rm.BatchNormalize(mode=["activation", "feature"][cls.mode])
        layer.params = {"w": w, "b": b}
        with layer.train():
            return layer(x)

    @classmethod
    def forward(cls, handle, x, w, b):
        y = rm.get_gpu(x).empty_like_me()
        running, saved = ([rm.get_gpu(w).zeros_like_me() for _ in range(2)] for _ in range(2))
        cu.cuBatchNormalizatoinForward(handle, x, *running, w, b, y, *saved, mode=cls.mode)
        node = cls._create_node(y)
        node.attrs._saved = saved
        return node

    def backward_into(self, handle, dy, x, w, b, *gradients):
        saved = self.attrs._saved
        cu.cuBatchNormalizatoinBackward(handle, x, w, dy, *saved, *gradients, mode=self.mode)


class ElementBatchNorm(BatchNorm):
    shapes, mode = [(4, 3, 2), (1, 3, 2), (1, 3, 2)], 0


OPS = Conv, Deconv, MaxPool, AveragePool, Lrn, Softmax, SampleSoftmax, BatchNorm, ElementBatchNorm


@on_gpu
@pytest.mark.parametrize("op", OPS)
def test_a_users_op_equals_the_built_in_one(gpu, op):
    inputs = [rm.Variable(randn(*shape)) for shape in op.shapes]
    y = op(*inputs)
    dy = randn(*y.shape)
    ours = [y, *map(y.grad(dy).get, inputs)]
    with cu.disable_cuda():
        y = op.built_in(*inputs)
        expected = [y, *map(y.grad(dy).get, inputs)]
    for actual, reference in zip(ours, expected, strict=True):
        assert_close(actual, reference, 1e-4)


@on_gpu
def test_the_ops_of_the_manual(gpu):
    names = {}
    exec(script_of(ROOT / "docs" / "custom-ops.md"), names)
    x = randn(2, 3, 4, 6)
    assert_close(names["Halve"](rm.Variable(x)), rm.max_pool2d(x, 2, 2))


@on_gpu
def test_running_statistics_move_in_training_and_serve_in_inference(gpu):
    x, ones = randn(6, 3), np.ones((1, 3))
    mean, variance, y = rm.GPUValue(0 * ones), rm.GPUValue(ones), rm.GPUValue(shape=x.shape)
    arguments = x, mean, variance, 2 * ones, ones, y, mean.copy(), mean.copy()
    moved = x.mean(0, keepdims=True) / 4, 0.75 + x.var(0, ddof=1, keepdims=True) / 4
    with cu.cudnn_handler() as handle:
        cu.cuBatchNormalizatoinForward(handle, *arguments, momentum=0.25)
        cu.cuBatchNormalizatoinForward(handle, *arguments, momentum=0.25, inference=True, eps=0.5)
    assert_close(mean.new_array(), moved[0])
    assert_close(variance.new_array(), moved[1])
    assert_close(y.new_array(), 2 * (x - moved[0]) / np.sqrt(moved[1] + 0.5) + 1)


@on_gpu
def test_the_elementwise_calls(gpu):
    p, t, out = np.array([[0, 0.25, 0.75]]), np.array([[0, 2, 1.0]]), rm.GPUValue(shape=(1, 3))
    cu.cucross_entropy(rm.Node(p), rm.GPUValue(t), out)
    assert_close(float(cu.cusum(out)), np.log(0.25**2 * 0.75))
    cu.cuadd(rm.GPUValue(p), -0.5, out)
    cu.curelu_foward(out, out)
    assert out.new_array().tolist() == [[0, 0, 0.25]]


@on_gpu
def test_what_does_not_fit_is_refused_and_nothing_is_written(gpu):
    x, w = rm.GPUValue(randn(2, 4, 7, 8)), rm.GPUValue(randn(6, 4, 3, 2))
    y, wide = rm.GPUValue(np.zeros((2, 6, 4, 6))), rm.GPUValue(x, dtype=np.float64)
    cases = [
        ((x, w, y[:1]), ValueError, r"y is \(1, 6, 4, 6\) but must be \(2, 6, 4, 6\)"),
        ((x, w[:3], y), ValueError, "its descriptor says"),
        ((x[:, :3], w, y), ValueError, "do not fit"),
        ((wide, w, y), TypeError, "x is float64, w is float32"),
        ((x, w, rm.GPUValue(y, dtype=np.float64)), TypeError, "y is float64"),
        ((x, w, np.zeros(y.shape)), TypeError, "cannot write to y"),
        ((x, w, rm.get_gpu(rm.Node(y))), TypeError, "cannot write to y"),
        ((None, w, y), TypeError, "x is a NoneType"),
    ]
    with cu.cudnn_handler() as handle:
        for values, error, pattern in cases:
            with pytest.raises(error, match=pattern):
                cu.cuConvolutionForward(handle, *descriptors(w), *values)
        with pytest.raises(ValueError, match=r"needs \(1, 4, 1, 1\)"):
            cu.cuBatchNormalizatoinBackward(handle, x, w, x, w, w, x, w, w, mode=1)
    assert not y.new_array().any()


def test_descriptors_need_no_gpu_and_check_their_arguments():
    assert cu.createConvplutionDescriptor(0, 1, (2, 2), "float64").window == (1, 0, (2, 2))
    with pytest.raises(TypeError, match="precision is"):
        cu.ConvolutionDescriptor((0, 0), (1, 1), (1, 1))
    with pytest.raises(ValueError, match="0 or 1"):
        cu.createPoolingDescriptor(2, 0, 2, 2)
    with pytest.raises(TypeError, match="cudnn_handler"):
        cu.cuSoftmaxForward(None, None, None)


def test_renoms_paths_hold_every_call():
    calls = {name for name in cu.__all__ if getattr(cu, name).__module__.endswith("renom")}
    assert len(calls) > 20 and calls <= set(MODULES["renom.cuda"].split())
