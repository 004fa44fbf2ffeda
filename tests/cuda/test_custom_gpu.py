"""What users write their own GPU ops with: GPUValue, elementwise kernels and cuDNN's calls."""

import operator

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
X = np.array([[-1, 2, 3, -4], [5, -6, 7, 8]], np.float32) / 4
LEAKY = rm.cuda.elementwise("x, y, slope", "x > 0 ? y : slope * y")


def host(value):
    assert isinstance(value, rm.GPUValue)
    return value.new_array()


# ---- Ops in ReNom's two styles ----


class Leaky(rm.UnaryOp):
    @classmethod
    def _oper_gpu(cls, x):
        return LEAKY(x, x, 0.1)

    def _backward_gpu(self, context, dy, **kwargs):
        x = self.attrs._arg
        x._update_diff(context, LEAKY(x, dy, 0.1), **kwargs)


class Gated(rm.BinOp):
    @classmethod
    def _oper_gpu(cls, lhs, rhs):
        return rm.get_gpu(lhs) * rm.get_gpu(rhs).sigmoid()

    def _backward_gpu(self, context, dy, **kwargs):
        lhs, rhs = self.attrs._lhs, self.attrs._rhs
        gate = rm.get_gpu(rhs).sigmoid()
        if isinstance(lhs, rm.Node):
            lhs._update_diff(context, rm.get_gpu(dy) * gate, **kwargs)
        if isinstance(rhs, rm.Node):
            rhs._update_diff(context, rm.get_gpu(dy) * rm.get_gpu(self) * (1 - gate), **kwargs)


class Softmax(rm.Node):
    def __new__(cls, x):
        return cls.calc_value(x)

    @classmethod
    def _oper_gpu(cls, x):
        with rm.cuda.cudnn_handler() as handle:
            node = cls._create_node(handle.softmax_forward(x))
        node.attrs._x = x
        return node

    def _backward_gpu(self, context, dy, **kwargs):
        with rm.cuda.cudnn_handler() as handle:
            self.attrs._x._update_diff(context, handle.softmax_backward(self, dy), **kwargs)


def test_ops_in_both_styles_match_the_built_in_ones():
    results = []
    for f in (
        lambda x: Softmax(Gated(Gated(X, x), Leaky(x))),
        lambda x: rm.softmax(X * rm.sigmoid(x) * rm.sigmoid(rm.leaky_relu(x, 0.1))),
    ):
        x = rm.Variable(X)
        y = f(x)
        results.append((y, y.grad(X).get(x)))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_a_step_with_users_ops_can_be_captured():
    def train(wrap):
        w, opt = rm.Variable(X), rm.Sgd()
        step = wrap(lambda x: rm.sum(Softmax(Gated(Leaky(w), x)) * x).grad().update(opt))
        for count in range(4):
            step(X + count)
        return w

    assert_close(train(rm.capture), train(lambda step: step))


def test_an_op_without_a_gpu_method_is_an_error():
    class HostOnly(rm.UnaryOp):
        _oper_cpu = classmethod(lambda cls, x: x)

    with pytest.raises(TypeError, match="HostOnly defines no _oper_gpu"):
        HostOnly(X)


# ---- Elementwise kernels ----


def test_a_kernel_takes_any_kind_of_value_and_broadcasts():
    slopes = np.array([[2], [3]])
    for x in (X, rm.GPUValue(X), rm.Node(X) * 1, rm.GPUValue(X.T.copy()).T):
        assert_close(host(LEAKY(x, x, slopes)), np.where(X > 0, X, slopes * X))
    assert host(LEAKY(X[:0], 1, 2)).shape == (0, 4)
    assert host(LEAKY(-1, 2, 3)) == 6
    assert LEAKY(rm.Node(X).astype("bfloat16"), 1, 2).dtype.name == "bfloat16"
    assert_close(host(LEAKY(rm.GPUValue([0, 1], dtype=np.int32), 1, 0.5)), [0.5, 1])


def test_statements_a_preamble_and_float64(float64):
    code = """
        T total = 0;  // Braces, comments; and loops all work.
        for (int k = 0; k < n; ++k) { total += twice(x); }
        return total;
    """
    kernel = rm.cuda.elementwise("x, n", code, "__device__ T twice(T x) { return 2 * x; }")
    x = np.random.randn(3000)
    assert_close(host(kernel(x, 3)), 6 * x, 1e-14)


def test_a_kernel_works_in_the_formulas_of_an_op():
    class Op(rm.Op):
        forward = staticmethod(lambda xp, x: LEAKY(x, x, 0.1))
        gradients = staticmethod(lambda xp, dy, y, x: (lambda: LEAKY(x, dy, 0.1),))

    assert rm.gradcheck(Op, X)


def test_mistakes_in_a_kernel_are_explained():
    with pytest.raises(ValueError, match=r"(?s)does not compile.*code[(:]2.*undefined_name"):
        rm.cuda.elementwise("x", "T y = x;\nreturn undefined_name;")(X)
    with pytest.raises(ValueError, match="no result"):
        rm.cuda.elementwise("x", "T y = x; y + 1;")
    with pytest.raises(ValueError, match="without types"):
        rm.cuda.elementwise("float x", "x")
    with pytest.raises(TypeError, match=r"\(x, y, slope\) but got 1"):
        LEAKY(X)
    with pytest.raises(TypeError, match="slope is a str"):
        LEAKY(X, X, "1")
    with pytest.raises(ValueError, match=r"\(2, 4\) and \(4, 2\)"):
        LEAKY(X, X.T, 1)
    with rm.cuda.use_cuda(False), pytest.raises(ValueError, match="not active"):
        LEAKY(X, X, 1)


# ---- GPUValue ----


def test_making_and_describing_a_value():
    value = rm.GPUValue(X.astype(np.float64))
    assert (value.shape, value.size, value.nbytes, value.device_id) == ((2, 4), 8, 32, 0)
    assert value.dtype == np.float32
    assert rm.GPUValue(shape=(3, 1), dtype=np.float64).nbytes == 24
    assert value.empty_like_me().shape == (2, 4)
    assert_close(host(value.zeros_like_me()), 0 * X)
    assert_close(host(value.ones_like_me()), 0 * X + 1)
    assert rm.get_gpu(value) is value and rm.get_gpu(2) == 2
    assert_close(host(rm.get_gpu(X)), X)
    with rm.cuda.disable_cuda(), pytest.raises(ValueError, match="not active"):
        rm.GPUValue(X)


def test_copies_are_private_and_views_are_shared():
    value, landing = rm.GPUValue(X), np.empty_like(X)
    copied, flat = value.copy(), value.reshape(8)
    alias = rm.GPUValue(shape=(4, 2), ptr=value)
    value.to_gpu(X + 1)
    flat[0] = 9
    value[1, 1:3] = rm.GPUValue([7, 8])
    expected = X + 1
    expected[0, 0], expected[1, 1:3] = 9, (7, 8)
    assert_close(host(alias), expected.reshape(4, 2))
    assert_close(host(copied), X)
    copied.copy_from(value)
    copied.to_cpu(landing)
    assert_close(landing, expected)


def test_shapes_indexing_and_products():
    value = rm.GPUValue(X)
    pairs = [
        (value.T, X.T),
        (value.transpose((1, 0)), X.T),
        (value[1, ::2], X[1, ::2]),
        (value[np.array([1, 1])], X[[1, 1]]),
        (value.dot(value.T), X @ X.T),
        (value.T @ value, X.T @ X),
        (value.tanh(), np.tanh(X)),
        (value.sigmoid(), 1 / (1 + np.exp(-X))),
        *zip(value.split(2), np.split(X, 2), strict=True),
        *zip(value.hsplit([1]), np.hsplit(X, [1]), strict=True),
    ]
    for actual, expected in pairs:
        assert_close(host(actual), expected)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow"])
def test_arithmetic(name):
    op, a, b = getattr(operator, name), np.abs(X), np.abs(X[0])
    value = rm.GPUValue(a)
    for other, plain in (rm.GPUValue(b), b), (b, b), (2, 2):
        assert_close(host(op(value, other)), op(a, plain))
        assert_close(host(op(other, value)), op(plain, a))
    assert getattr(operator, f"i{name}")(value, 2) is value
    assert_close(host(value), op(a, 2))


def test_a_nodes_value_cannot_be_changed_through_get_gpu():
    node = rm.Node(X)
    value = rm.get_gpu(node)
    with pytest.raises(ValueError, match="read-only"):
        value[0] = 1
    value += 1
    assert_close(host(value), X + 1)
    assert_close(host(node.get_gpu()), X)


# ---- The handle ----


def built_in(function, *arrays):
    """The result on the CPU, the dy that was used, and each input's gradient."""
    with rm.cuda.disable_cuda():
        inputs = [rm.Variable(array) for array in arrays]
        y = function(*inputs)
        dy = np.random.randn(*y.shape)
        return y, dy, list(map(y.grad(dy).get, inputs))


def assert_results(values, expected):
    for value, reference in zip(values, expected, strict=True):
        assert_close(host(value), reference, 1e-4)


def test_convolution_calls():
    x, w = np.random.randn(2, 4, 5, 5), np.random.randn(8, 4, 3, 3)
    layer = rm.ConvNd(8, 3, padding=1, stride=2, ignore_bias=True)

    def convolve(x, w):
        layer.params = {"w": w}
        with layer.train():
            return layer(x)

    y, dy, gradients = built_in(convolve, x, w)
    with rm.cuda.cudnn_handler() as handle:
        ours = [
            handle.convolution_forward(rm.Node(x), rm.GPUValue(w), 2, 1),
            handle.convolution_backward_data(dy, w, x.shape, 2, 1),
            handle.convolution_backward_filter(x, dy, w.shape, stride=2, padding=1),
        ]
    assert_results(ours, [y, *gradients])


@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("pooling", lambda x: rm.max_pool2d(x, 2, 2), {"kernel": 2, "stride": 2}),
        ("pooling", lambda x: rm.average_pool2d(x, 3), {"kernel": 3, "mode": "average"}),
        ("lrn", rm.Lrn(3, 1, 0.1), {"n": 3, "k": 1, "a": 0.1}),
    ],
)
def test_pooling_and_lrn_calls(name, function, options):
    x = np.random.randn(2, 4, 4, 4)
    y, dy, gradients = built_in(function, x)
    with rm.cuda.cudnn_handler() as handle:
        result = getattr(handle, f"{name}_forward")(x, **options)
        dx = getattr(handle, f"{name}_backward")(x, result, dy, **options)
    assert_results([result, dx], [y, *gradients])


@pytest.mark.parametrize(("mode", "shape"), [("feature", (1, 3, 1)), ("activation", (1, 3, 5))])
def test_batch_norm_calls(mode, shape):
    x, w, b = np.random.randn(4, 3, 5), np.random.randn(*shape), np.random.randn(*shape)
    layer = rm.BatchNormalize(mode=mode)

    def normalize(x, w, b):
        layer.params = {"w": w, "b": b}
        with layer.train():
            return layer(x)

    y, dy, gradients = built_in(normalize, x, w, b)
    with rm.cuda.cudnn_handler() as handle:
        result, mean, inverse = handle.batch_norm_forward(x, w, b)
        again = handle.batch_norm_inference(x, w, b, mean, inverse**-2, epsilon=0)
        ours = [result, again, *handle.batch_norm_backward(dy, x, w, mean, inverse)]
        with pytest.raises(ValueError, match=r"shape \(3,\)"):
            handle.batch_norm_forward(x, w, np.zeros(3))
    assert_results(ours, [y, y, *gradients])
