"""Other libraries see a Node's values. On the GPU a direct read gives them or NaN."""

import io

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

A = np.random.default_rng(0).random((6, 5), np.float32)


class Same(rm.Model):
    def forward(self, x):
        return x * 1


KINDS = {
    "leaf": rm.Node,
    "variable": rm.Variable,
    "output": lambda values: Same()(rm.Node(values)),
    "history": lambda values: rm.Variable(values) * 1,
}
PLOTS = {
    "plot": lambda ax, make: ax.plot(make(A[0]), make(A.T)),
    "losses": lambda ax, make: ax.plot([np.sum(make(row)) for row in np.round(A * 8)]),
    "hist": lambda ax, make: ax.hist(make(A[0])),
    "bar": lambda ax, make: ax.bar(range(5), make(A[0])),
    "imshow": lambda ax, make: ax.imshow(make(A)),
    "scatter": lambda ax, make: ax.scatter(make(A[0]), make(A[1]), c=make(A[2])),
    "contourf": lambda ax, make: ax.contourf(make(A)),
}


def picture(draw, make):
    figure = pytest.importorskip("matplotlib.figure").Figure((1, 1), 30)
    draw(figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[]), make)
    figure.savefig(pixels := io.BytesIO(), format="raw")
    return pixels.getvalue()


def readable(device, directly=True):
    """The ways to make a Node whose values a library is promised."""
    return [
        make for kind, make in KINDS.items() if kind != "history" or device == "cpu" or not directly
    ]


@pytest.mark.parametrize("name", PLOTS)
def test_matplotlib_draws_the_same_picture(name, device):
    expected = picture(PLOTS[name], np.array)
    for make in readable(device, name in ("imshow", "scatter", "contourf")):
        assert picture(PLOTS[name], make) == expected


def test_pandas(device):
    pd = pytest.importorskip("pandas")
    for make in readable(device):
        assert_close(pd.DataFrame(make(A)).mean().to_numpy(), A.mean(0))
        assert_close(pd.DataFrame({"a": make(A[0])}).to_numpy(), A[:1].T)
        assert_close(pd.Series(make(A[0])).to_numpy(), A[0])


def test_scikit_learn(device):
    metrics = pytest.importorskip("sklearn.metrics")
    for make in readable(device):
        assert_close(metrics.mean_squared_error(make(A), 2 * A), np.mean(A * A))
        assert_close(metrics.pairwise_distances(make(A)), metrics.pairwise_distances(A))


def test_masked_arrays(device):
    for make in readable(device):
        assert_close(np.ma.masked_less(make(A), 0.5).sum(), A[A >= 0.5].sum())
        assert_close(np.ma.array(make(A), mask=A < 0.5).mean(), A[A >= 0.5].mean())


def test_parts_of_a_models_output_are_real_on_the_host(device):
    y = KINDS["output"](A)
    for part in (lambda x: x[1:].T, lambda x: x.reshape(3, 10)[0], lambda x: x[A[:, 0] > 0.5, 1]):
        assert_close(np.asarray(part(y)), part(A), 0)


@pytest.mark.gpu
def test_a_direct_read_of_an_intermediate_is_nan(gpu):
    pd = pytest.importorskip("pandas")
    x = KINDS["history"](A)
    assert pd.DataFrame(x).isna().to_numpy().all()
    assert np.isnan(np.ma.array(x).sum())
