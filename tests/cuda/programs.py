"""Random NumPy programs of views, maps and reductions, to run on arrays or on Nodes."""

import numpy as np

import renomlike as rm

LENGTHS = 1, 2, 3, 4, 5, 9, 12, 17, 32, 40


def random_slice(rng, n):
    start = int(rng.integers(n))
    forwards = slice(start, None, int(rng.choice([1, 1, 2, 3])))
    options = slice(None), forwards, slice(start, None, -1), slice(start + 1), start
    return options[rng.integers(len(options))]


def other_shape(rng, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def _step(rng, x, earlier):
    axis = int(rng.integers(x.ndim))
    axes = tuple(a for a in range(x.ndim) if a == axis or rng.random() < 0.3)
    alike = [y for y in earlier if y.shape == x.shape]
    other, n = alike[rng.integers(len(alike))], x.shape[axis]
    index = tuple(random_slice(rng, length) for length in x.shape)
    whole, ids = (slice(None),) * axis, rng.integers(n, size=rng.choice(LENGTHS))
    reduce = (np.sum, np.mean, np.max, np.min)[rng.integers(4)]
    moves = (
        lambda: x[index],
        lambda: x.transpose(rng.permutation(x.ndim)),
        lambda: x.reshape(other_shape(rng, x.size)),
        lambda: np.roll(x, int(rng.integers(-9, 9)), axis) - other,
        lambda: np.pad(x, rng.integers(5, size=(x.ndim, 2))),
        lambda: np.concatenate([x, other * 2, x[(*whole, slice(1))]], axis),
        lambda: np.pad(x, 1, ("edge", "wrap", "reflect")[rng.integers(3)]),
        lambda: np.repeat(x, 2, axis),
        lambda: np.take(x, ids, axis),
        lambda: rm.index_set(x, index, other[index] * 3),
    )
    of_complex = (
        lambda: x * other.conj() / (1 + abs(x) ** 2),
        lambda: np.exp(1j * x.real) * other + np.log(2 + 1j * x.imag),
        lambda: np.where(rng.random(x.shape) < 0.5, x, other.real) / (3j + np.tanh(other.imag)),
        lambda: np.sqrt(1 + 1j * x.real) - x.mean(axes, keepdims=True),
        lambda: rm.index_add(other, (*whole, ids), np.take(x, ids[::-1], axis)),
        lambda: x.sum(axes) / n,
        lambda: np.moveaxis(x, axis, -1) @ np.resize(other, (n, len(ids))) / n,
        lambda: np.fft.fftn(x, axes=axes, norm="ortho"),
        lambda: np.fft.ifft(x, len(ids), axis),
        lambda: np.fft.rfftn(x.imag, axes=axes[::-1], norm="forward"),
        lambda: 1j * np.fft.irfftn(x, rng.choice(LENGTHS[:7], len(axes)), axes, "ortho"),
    )
    of_real = (
        lambda: np.sin(x) + 0.3 * other,
        lambda: np.tanh(x * other + x),
        lambda: rm.index_add(other, (*whole, ids), np.cos(np.take(x, ids[::-1], axis))),
        lambda: reduce(x, axes, keepdims=bool(rng.integers(2))),
        lambda: x - 0.5 * reduce(x, axes, keepdims=True),
        lambda: x / np.sqrt(np.var(x, axes, keepdims=True) + 1),
        lambda: np.sin(np.expand_dims(x, axis) - np.expand_dims(other, axis + 1)),
    )
    steps = moves + (of_complex if x.dtype.kind == "c" else of_real)
    return steps[rng.integers(len(steps))]()


def run(seed, steps=7, is_complex=False):
    """The results of a program, and the gradients of its two inputs."""
    rng = np.random.default_rng(seed)
    shape = rng.choice(LENGTHS, rng.integers(1, 4))
    inputs = [rm.Variable(rng.standard_normal(shape)) for _ in range(2)]
    values = [inputs[0], inputs[0] * inputs[1]]
    if is_complex:
        values = [values[0] + 1j * values[1], values[1] * (0.5 - 1j)]
    for _ in range(steps):
        x = _step(rng, values[-1] if rng.random() < 0.8 else values[-2], values)
        if x.size <= 20_000 and x.ndim <= 5:
            values.append(x if x.ndim else x.reshape(1))
    parts = [x.real + x.imag if is_complex else x for x in values[-2:]]
    loss = sum(np.mean(x * rng.standard_normal(x.shape)) for x in parts) + inputs[1].mean()
    grads = loss.grad()
    return [np.array(rm.to_value(x)) for x in (loss, *map(grads.get, inputs), *values[:1:-1])]
