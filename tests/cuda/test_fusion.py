"""Generated kernels against NumPy, and fused networks against unfused ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import renomlike as rm
from renomlike.cuda import gpuvalue, runtime
from renomlike.cuda.lowering import assembly, fusion
from renomlike.cuda.runtime import replay

from ..helpers import assert_close, record_launches
from . import programs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@st.composite
def views(draw, shape):
    """A host and a device array that broadcast to the shape, with the same odd strides."""
    own = [draw(st.sampled_from([n, n, 1])) for n in shape]
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    start = draw(st.sampled_from([0, 0, 1]))
    whole = np.random.randn(*(own[a] * abs(steps[a]) + start for a in order)).astype(np.float32)
    index = tuple(slice(None, None, step) for step in steps)
    return [
        array[(slice(start, None),) * len(shape)].transpose(tuple(np.argsort(order).tolist()))[
            index
        ]
        for array in (whole, runtime.upload(whole))
    ]


@pytest.mark.parametrize(
    "shape", [(3, 45, 91, 91), (11, 301, 450, 6), (13, 700, 1000), (900_001, 3)]
)
def test_a_thread_that_takes_several_elements_finds_each(shape):
    x, y = (np.random.randint(1, 9, each).astype(np.float32) for each in (shape, shape[1:]))
    for function in (
        lambda x, y: np.roll(x, 1, 0) * y + np.roll(x, 2, -1),
        lambda x, y: np.pad(x, 1)[1:] * 2,
        lambda x, y: x[..., ::-1] * (x * y).sum(-1, keepdims=True),
    ):
        assert_close(function(rm.Node(x), rm.Node(y)), function(x, y), 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", [np.divide, lambda a, b: np.sqrt(a)])
def test_quotients_and_roots_are_rounded_as_in_numpy(function):
    limits = np.finfo(np.float32)
    ends = np.float32([0, limits.tiny, 1, 3, limits.max, np.inf, np.nan])
    ends = np.reshape(np.meshgrid(*[[*ends, *-ends]] * 2), (2, -1))
    any_bits = np.random.randint(1 << 32, size=(2, 1 << 22), dtype=np.uint32).view(np.float32)
    whole = np.random.randint(1, 1 << 12, (2, 1 << 20)).astype(np.float32)
    a, b = np.concatenate([ends, any_bits, whole, [whole[0] * whole[1], whole[1]]], 1)
    found, expected = function(rm.Node(a), rm.Node(b)).as_ndarray(), function(a, b)
    sizes = np.abs([a, b, expected])
    is_normal = ~((sizes > 0) & (sizes < limits.tiny)).any(0)  # The device flushes the others.
    a, found, expected = a[is_normal], found[is_normal], expected[is_normal]
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    units = found.view(np.int32).astype(np.int64) - expected.view(np.int32)
    assert (abs(units) <= 2 * (abs(a) < 1e-30))[~np.isnan(expected)].all()


@settings(max_examples=20)
@given(st.data(), st.lists(st.sampled_from([1, 3, 8, 12]), min_size=1, max_size=4).map(tuple))
def test_any_strides_and_axes(data, shape):
    (a, device_a), (b, device_b) = data.draw(views(shape)), data.draw(views(shape))
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    value = fusion.defer(lambda x, y, z: x * y + z, (device_a, device_b, 2.0), shape, a.dtype)
    expected = np.broadcast_to(a * b + 2, shape)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    total = fusion.force(fusion.reduce("sum", value, axes, a.dtype, shape=kept))
    assert_close(total.get(), expected.sum(axes, np.float64, keepdims=True))
    assert_close(fusion.force(value).get(), expected)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_fused_unfused_and_on_the_cpu(seed, is_complex):
    precision, tol = (np.float32, 1e-4) if seed % 3 else (np.float64, 1e-10)
    with rm.config.using(precision=precision):
        with rm.cuda.disable_cuda():
            expected = programs.run(seed, is_complex=is_complex)
        for fused in (True, False):
            with rm.config.using(fusion=fused):
                found = programs.run(seed, is_complex=is_complex)
                for value, reference in zip(found, expected, strict=True):
                    assert_close(value, reference, tol)


@pytest.mark.parametrize("columns", [24, 650])
def test_many_blocks(columns):
    x, b = np.random.randn(600_000 // columns, columns), np.random.randn(columns)
    y = rm.relu(rm.Node(x) + b)
    assert_close(y.sum(0), np.maximum(x + b, 0).sum(0))
    assert_close(y, np.maximum(x + b, 0))


@pytest.mark.parametrize("columns", [1, 12, 128])
def test_many_sums_in_one_kernel(columns):
    x = np.random.randn(8192, columns)
    y = rm.Node(x) * 2
    for k, total in enumerate([(y + k).mean(0) for k in range(11)]):
        assert_close(total, 2 * x.mean(0) + k)


def test_picks_from_one_row_of_a_short_waiting_table():
    table, x, ids = np.random.randn(2, 4), np.random.randn(2, 4), np.arange(8).reshape(2, 4) % 3
    assert_close((rm.Node(table) * 2)[1][ids] * np.tanh(rm.Node(x)), 2 * table[1][ids] * np.tanh(x))


def test_a_long_formula_is_summed_by_many_blocks():
    def decayed(x, rate):
        for _ in range(45):
            x = x - rate * x
        return x.sum()

    x = np.random.rand(6000)
    assert_close(decayed(rm.Node(x), 0.01), x.sum() * 0.99**45)


def test_logsumexp_of_all_pairs_stores_none_of_them(monkeypatch):
    import cupy

    x, sizes, allocate = np.random.randn(256), [], cupy.cuda.alloc
    monkeypatch.setattr(cupy.cuda, "alloc", lambda n: sizes.append(n) or allocate(n))
    w, weights = rm.Variable(x), np.exp(x[:, None] * x)
    found = rm.logsumexp(w[:, None] * x, 1).sum().grad().get(w)
    assert_close(found, weights @ x / weights.sum(1))
    assert max(sizes) < weights.size


def test_many_dot_products_are_one_kernel(monkeypatch):
    a, b = np.random.randn(2, 40, 30, 12)
    launches = record_launches(monkeypatch)
    found = np.einsum("ijk,ijk->ij", np.tanh(rm.Node(a)), b)
    assert_close(found, (np.tanh(a) * b).sum(-1))
    assert len(launches) == 1


@pytest.mark.parametrize("sizes", [(3000, 3, 2), (3, 3000, 9), (2, 3, 3000), (1, 3000, 1)])
def test_a_product_with_two_tiny_lengths_is_one_kernel(sizes, monkeypatch):
    a, b = np.random.randn(*sizes[:2]), np.random.randn(*sizes[1:])
    launches = record_launches(monkeypatch)
    assert_close(np.tanh(rm.Node(a)) @ np.sin(rm.Node(b)), np.tanh(a) @ np.sin(b))
    assert len(launches) == 1


def test_numbers_and_triangles_upload_nothing(monkeypatch):
    x, sizes, upload = np.random.randn(40, 40), [], runtime.upload
    node = rm.Node(x).to_gpu()
    monkeypatch.setattr(runtime, "upload", lambda a: sizes.append(a.size) or upload(a))
    assert_close(np.tril(np.diff(node, prepend=2), 1), np.tril(np.diff(x, prepend=2), 1))
    assert sizes == []


def test_a_complex_chain_is_one_kernel_and_uploads_no_number(monkeypatch):
    def chain(x):
        return ((z := np.exp(2j * x)) / (1j - z.conj()) * x).imag[::-1]

    x = np.random.randn(40)
    node, launches = rm.Node(x).to_gpu(), record_launches(monkeypatch)
    monkeypatch.delattr(runtime, "upload")
    assert_close(chain(node), chain(x), 1e-4)
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_sums_and_products_of_many_terms(dtype):
    a, b = (np.random.randn(2, 70_000, 12) + 1j * np.random.randn(2, 70_000, 12)).astype(dtype)
    with rm.config.using(precision=a.real.dtype.type), rm.autocast("bfloat16"):
        x, tol = rm.Node(a), 100 * np.finfo(dtype).eps
        for axis in (0, 1, None):
            assert_close((x * b).sum(axis), (a.astype(complex) * b).sum(axis), tol)
        assert_close(x.T @ b, a.T.astype(complex) @ b, 10 * tol)


def test_complex_quotients_neither_overflow_nor_vanish():
    z = np.array([3e30 + 4e30j, 4e-30 - 3e-30j, 2j], np.complex64)
    assert_close(rm.Node(z) / (2j * z), np.full(3, -0.5j))


def test_rolling_an_empty_array():
    w = rm.Variable([1.0, 2.0])
    y = np.roll(np.broadcast_to(w, (0, 2)), 1, (0, 1))
    assert_close((y.sum() + w.sum()).grad().get(w), [1, 1])
    assert (y + 1).as_ndarray().shape == (0, 2)


def test_a_chain_is_one_kernel(monkeypatch):
    launches, x = record_launches(monkeypatch), rm.Node([1.0, -2.0])
    assert_close(rm.relu(x * 2 + x) - 1, [2, -1])
    assert len(launches) == 1
    with rm.config.using(fusion=False):
        assert_close(rm.relu(x * 2 + x) - 1, [2, -1])
    assert len(launches) == 5


def test_a_pending_result_keeps_the_weights_that_it_was_made_from():
    w = rm.Variable([1.0])
    pending = w * 2
    w.copy_from(rm.Node([5.0]) * 1)
    assert_close(pending, [2])


class Residual(rm.Model):
    def __init__(self):
        def unit(**conv):
            return rm.Sequential([rm.Conv2d(16, **conv), rm.BatchNormalize(mode="feature")])

        self.stem, self.a, self.b = unit(padding=1), unit(padding=1), unit(padding=1)
        self.shortcut, self.head = unit(filter=1), rm.Dense(3)

    def forward(self, x):
        x = rm.max_pool2d(rm.relu(self.stem(x)), 3, 2, 1)
        self.held = self.a(x)
        x = rm.relu(self.b(rm.relu(self.held)) + x)
        x = rm.relu(self.a(x) + self.shortcut(rm.Lrn(a=0.1)(x)))
        return self.head(rm.global_average_pool(x))


@pytest.mark.parametrize("low, tol", [(None, 1e-4), ("bfloat16", 5e-2), ("float16", 1e-2)])
def test_fused_and_unfused_agree_with_the_cpu(low, tol):
    model, x, labels = Residual(), np.random.randn(6, 3, 8, 8), np.arange(6) % 3

    def results():
        with model.train(), rm.autocast(low):
            loss = rm.softmax_cross_entropy(model(x), labels)
        grads = loss.grad()
        return [loss, *(grads.get(node) for node in (model.held, *model.parameters().values()))]

    with rm.cuda.disable_cuda():
        expected = results()
    for fused in (True, False):
        with rm.config.using(fusion=fused):
            actual = results()
        assert actual[0].dtype == actual[-1].dtype == np.float32
        for value, reference in zip(actual, expected, strict=True):
            assert_close(value, reference, tol)


def test_replayed_convolutions_follow_new_values():
    """From the third step on, eager convolutions with the same addresses launch as graphs."""

    def train(on_gpu):
        np.random.seed(0)
        model, opt, losses = Residual(), rm.Sgd(0.01), []
        with rm.cuda.use_cuda(on_gpu):
            for _ in range(8):
                with model.train():
                    loss = rm.mean(model(np.random.randn(4, 3, 8, 8)) ** 2)
                loss.grad().update(opt)
                losses.append(float(loss))
        return losses

    replay.forget()
    with rm.config.using(precision=np.float64):
        assert_close(train(True), train(False), 1e-9)
    assert any(replay._replays().graphs.values())


def test_host_zeros_are_not_uploaded_unless_they_were_written_to(monkeypatch):
    x = rm.Node(np.ones((64, 80))).to_gpu()
    zeros, upload, uploads = np.zeros_like(x), runtime.upload, []
    monkeypatch.setattr(runtime, "upload", lambda array: uploads.append(array) or upload(array))
    assert_close(zeros + x, np.ones(x.shape))
    assert not uploads
    zeros[-1, -1] = 2
    assert_close(zeros + x, np.asarray(zeros) + 1)


def test_products_of_one_input_share_its_16_bit_copy(monkeypatch):
    x, weights = rm.Node(np.ones((8, 16))), [rm.Variable(np.eye(16) * n) for n in (1, 2, 3)]
    with rm.autocast("float16"):
        warm = [x @ w for w in weights]
        launches, h = record_launches(monkeypatch), x + x
        results = [h @ w for w in weights]
    assert len(launches) == 1
    assert_close(sum(results), 2 * sum(warm))


def test_more_parts_than_one_launch_takes():
    def reverse(x):
        return np.concatenate([2 * part for part in np.split(x, [1, 4, *range(6, 900, 2)])[::-1]])

    x = np.random.randn(900, 4)
    assert_close(reverse(rm.Node(x)), reverse(x))


@pytest.mark.parametrize("width", [1, 3])
def test_many_columns_are_joined_one_after_another(width):
    def powers(x):
        return np.tanh(np.concatenate([x * k for k in range(12)], -1)).reshape(5, -1)

    x = np.random.randn(5, 8, width)
    y = powers(node := rm.Variable(x))
    assert_close(y, powers(x))
    assert_close(y.sum().grad().get(node), sum(k / np.cosh(k * x) ** 2 for k in range(12)))


@pytest.mark.parametrize("granted", [1, 2])
def test_running_out_of_memory_leaves_expressions_computable(granted, monkeypatch):
    x = rm.Node(np.ones((20_000, 4))).to_gpu()
    first, second = (2 * x).sum(0), (x * x).sum(0)
    allocate, left = runtime.cupy.cuda.alloc, iter(range(granted))

    def scarce(size):
        if next(left, None) is None:
            raise MemoryError
        return allocate(size)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(runtime.cupy.cuda, "alloc", scarce)
        first.get_gpu()
    assert_close(first, [40_000] * 4)
    assert_close(second, [20_000] * 4)


@pytest.mark.parametrize("dtype, start", [(np.int64, 2**62), (np.int32, -(2**31)), (np.int8, -4)])
def test_large_masks_of_ids_are_exact(monkeypatch, dtype, start):
    monkeypatch.setattr(gpuvalue, "_LARGE", 1)
    ids = (start + np.random.randint(8, size=(3, 37))).astype(dtype)

    def mask(x):
        return (x[:, :, None] == x[:, None]) & ~(x[0] < x[1])[:, None] | (x[2] >= x[0, ::-1])

    np.testing.assert_array_equal(mask(rm.GPUValue(ids, dtype=dtype)), mask(ids), strict=True)


def test_a_waiting_result_of_an_updated_weight_spoils_no_other():
    w = rm.Variable([1.0, 2.0])
    waiting = [w[::-1] * 2]
    w.copy_from(np.zeros(2))
    assert_close(rm.Node([3.0]) + 1, [4])
    assert_close(waiting[0], [4, 2])


def test_a_large_16_bit_sum_with_a_transpose():
    a, b = np.random.randint(-50, 50, (127_314, 78)), np.random.randint(-50, 50, (78, 127_314))
    x, w = rm.Node(a).astype("bfloat16"), rm.Variable(b)
    low = w.astype("bfloat16")
    y = x + low.T
    np.testing.assert_array_equal(y.as_ndarray(), a + b.T)
    np.testing.assert_array_equal(y.grad(x).get(low).as_ndarray(), a.T)


@pytest.mark.parametrize("dtype", ["bfloat16", np.float32, np.complex128])
@pytest.mark.parametrize("shape", [(3, 24, 28, 36), (2, 260, 4, 40), (7, 49, 13, 17)])
def test_transposes_in_tiles(shape, dtype):
    x = np.random.randint(-100, 100, shape)
    node = rm.Node(x).astype(dtype)
    node.get_gpu()
    for order in (0, 2, 3, 1), (0, 3, 1, 2), (3, 2, 1, 0):
        found = fusion.dense(node.transpose(order)._device_value())
        np.testing.assert_array_equal(runtime.download(found), x.transpose(order))


@pytest.mark.parametrize("count", [1200, 1201, 1207])
@pytest.mark.parametrize("each", [(), (3,), (8,), (10,)])
def test_many_values_for_few_sums(count, each, monkeypatch):
    monkeypatch.setattr(assembly, "_MANY", 1)
    x, ids = np.random.randn(2, count, *each), np.random.randint(0, 3, count)
    expected = np.zeros((2, 3, *each))
    np.add.at(expected, (slice(None), ids), x)
    assert_close(rm.index_add(np.zeros(expected.shape), np.s_[:, ids], rm.Node(x)), expected)


def test_a_scatter_in_strips(monkeypatch):
    monkeypatch.setattr(assembly, "_CACHED", 2000)
    x, (source, target) = np.random.randn(10, 96), np.random.randint(0, 10, (2, 50))
    expected = np.zeros(x.shape)
    np.add.at(expected, target, 2 * x[source])
    assert_close(rm.index_add(np.zeros(x.shape), target, 2 * rm.Node(x)[source]), expected)


def messages(n, rng):
    (i, j), x = rng.integers(0, n, (2, 5 * n + 1)), rm.Variable(rng.standard_normal((n, 12)))
    lengths = np.sqrt(((x[i, :3] - x[j, :3]) ** 2).sum(1) + 1)
    weights = rm.segment_softmax(lengths, j, n)[:, None]
    return x, rm.segment_sum(np.concatenate([x[i], np.sin(x[j])], 1) * weights, j, n)


def sentences(n, rng):
    x = rm.Variable(rng.standard_normal((n % 5 + 8, n, 32)))
    heads = x.reshape(len(x), n, 2, 16).swapaxes(1, 2)
    mixed = rm.softmax(heads @ heads.mT / 4 + np.triu(np.ones((n, n))), -1) @ heads
    return x, (mixed.swapaxes(1, 2).reshape(x.shape) - x.mean(1, keepdims=True))[:, 1:]


def fields(n, rng):
    x = rm.Variable(rng.standard_normal((n, 140 - n)))
    u = np.tanh(np.roll(x, n // 2, 0) + np.pad(x, 1)[2:, :-2])
    return x, u.T[::2] / (1 + u.std(0)[::2, None])


@pytest.mark.parametrize("program", [messages, sentences, fields])
def test_sizes_that_never_repeat(program):
    def run(n):
        x, y = program(n, np.random.default_rng(n))
        return [np.array(rm.to_value(each)) for each in (y, (y**2).sum().grad().get(x))]

    for n in [*range(20, 120, 8), 33, 35, 70, 64, 101]:
        with rm.cuda.disable_cuda():
            expected = run(n)
        for value, reference in zip(run(n), expected, strict=True):
            assert_close(value, reference, 1e-4)
