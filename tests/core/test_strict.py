"""The two levels of complaint, and what `strict` adds."""

import copy
import math
import pickle
import threading
import warnings

import numpy as np
import pytest

import renomlike as rm
from renomlike.core import complain, modes


def test_a_warning_points_at_the_users_line_once():
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(3):
            complain("lost")
        complain("lost")
    assert [(each.category, each.filename) for each in seen] == [(rm.GradientWarning, __file__)] * 2
    assert seen[1].lineno == seen[0].lineno + 1


def test_strict_raises_in_its_own_thread_only():
    modes_seen = []
    with rm.strict():
        thread = threading.Thread(target=lambda: modes_seen.append(modes.current.strict))
        thread.start()
        thread.join()
        with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="lost"):
            complain("lost")
    assert modes_seen == [False]
    with pytest.warns(rm.GradientWarning):
        complain("lost")


@pytest.mark.parametrize(
    "leave",
    [
        np.asarray,
        lambda y: np.array([y, y]),
        lambda y: np.ones((2, 2)).dot(y),
        lambda y: np.sum([y, y]),
    ],
)
def test_unseen_ways_out_give_nan(device, leave):
    with rm.strict():
        assert np.isnan(leave(rm.Variable([1.0, 2.0]) * 2)).all()


@pytest.mark.parametrize(
    "leave", [float, complex, math.exp, copy.deepcopy, rm.Node.copy, rm.Node.item, rm.Node.tolist]
)
def test_seen_ways_out_raise(device, leave):
    y = rm.Variable(1.0) * 2
    expected = leave(y)
    with rm.strict():
        with pytest.raises(ValueError, match=r"np\.copy.*as_ndarray\(\).*rm\.constant"):
            leave(y)
        with rm.no_grad():
            assert leave(y) == expected
        y.grad()
        assert leave(y) == expected


@pytest.mark.parametrize(
    "read",
    [
        *(str, repr, bool, int, round, np.copy, np.argmax, np.isfinite, rm.constant, rm.to_value),
        lambda y: f"{y:.2f}",
        lambda y: (y > 0, y == 3, 3 in y, np.allclose(y, 3)),
        lambda y: y.as_ndarray(),
        lambda y: pickle.loads(pickle.dumps(y)),
        lambda y: np.where(y > 0, np.exp(y), 0).sum(),
    ],
)
def test_the_library_sees_the_values_behind_the_placeholder(device, read):
    x = rm.Variable([1.5])
    expected = repr(read(x * 2))
    with rm.strict():
        assert repr(read(x * 2)) == expected


def test_strict_changes_no_gradient_of_any_order(device):
    x = rm.Variable([1.0, 2.0])
    with rm.strict():
        first = np.sum(x**3).grad(create_graph=True).get(x)
        assert np.isnan(np.asarray(first)).all()
        np.testing.assert_allclose(rm.to_value(np.sum(first).grad().get(x)), [6, 12])


def test_a_transform_names_the_unseen_way_out_under_a_nested_strict():
    with pytest.raises(ValueError, match=r"np\.asarray"):
        rm.grad(rm.strict()(lambda x: x * np.asarray(x * 2)))(1.0)
