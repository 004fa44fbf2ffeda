"""The hyperparameter searchers and the replay buffer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm

SEARCHERS = [rm.GridSearcher, rm.RandomSearcher, rm.BayesSearcher]


def search(searcher, score, *args):
    for params in searcher.suggest(*args):
        searcher.set_result(score(**params))
    return searcher


@pytest.mark.parametrize("kind", SEARCHERS)
def test_a_small_grid_is_covered_once_and_nan_ranks_last(kind):
    scores = {(1, "x"): np.nan, (1, None): 3, (2, "x"): np.inf, (2, None): rm.Node(1), (3, "x"): 2}
    searcher = kind({"a": [1, 2, 3], "b": ["x", None]})
    best = search(searcher, lambda a, b: scores.get((a, b), 4)).best(10)
    np.testing.assert_array_equal([result for _, result in best], [1, 2, 3, 4, np.inf, np.nan])
    assert searcher.best()[0] == ({"a": 2, "b": None}, 1)
    assert len(searcher.best()) == 3


def test_bayes_beats_random_on_a_smooth_function():
    def lowest(kind, seed):
        np.random.seed(seed)
        searcher = kind({"a": range(20), "b": np.random.permutation(20).tolist()})
        return search(searcher, lambda a, b: (a - 13) ** 2 + (b - 4) ** 2, 20).best(1)[0][1]

    bayes, random = (np.mean([lowest(kind, s) for s in range(5)]) for kind in SEARCHERS[:0:-1])
    assert bayes <= 1 < random


def test_a_huge_grid_is_never_listed():
    searcher = rm.BayesSearcher({name: range(1000) for name in "abcdefgh"})
    assert len(search(searcher, lambda **params: sum(params.values()), 4).best(9)) == 4


@pytest.mark.parametrize("kind", SEARCHERS)
def test_searchers_refuse_misuse(kind):
    for values in ([], 0.1, "adam"):
        with pytest.raises(ValueError, match="give a list"):
            kind({"a": values})
    with pytest.raises(ValueError, match="nothing has been suggested"):
        kind({"a": [1]}).set_result(1)


@given(st.integers(1, 6), st.integers(0, 15))
def test_a_full_buffer_forgets_its_oldest(capacity, steps):
    """F13."""
    buffer, state = rm.ReplayBuffer([1], (2, 2), capacity), np.zeros((2, 2), np.uint8)
    for step in range(steps):
        state[...] = step
        buffer.store(state, step, rm.Node(step), state + 1, step % 2)
    kept = list(range(steps))[-capacity:]
    assert len(buffer) == len(kept)
    assert buffer.get_minibatch(shuffle=False)[2].tolist() == kept
    prestates, actions, rewards, states, terminals = buffer.get_minibatch()
    assert sorted(rewards) == kept
    for column in (prestates[:, 0, 0], actions[:, 0], states[:, 1, 1] - 1):
        np.testing.assert_array_equal(column, rewards, strict=True)
    np.testing.assert_array_equal(terminals, rewards % 2 == 1, strict=True)


def test_a_refused_transition_evicts_nothing():
    buffer = rm.ReplayBuffer(1, 2, 1)
    buffer.store([1, 2], 0, 5, [3, 4], False)
    with pytest.raises(ValueError, match=r"state is int64 \(3,\).*\(2,\)"):
        buffer.store([0, 0], 0, 0, [0, 0, 0], False)
    assert buffer.get_minibatch()[0].tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="buffer_size"):
        rm.ReplayBuffer(1, 2, 0)


def test_results_for_a_list_of_suggestions_are_not_piled_on_the_last():
    searcher = rm.GridSearcher({"a": [1, 2, 3]})
    with pytest.raises(ValueError, match="not a list"):
        for params in list(searcher.suggest()):
            searcher.set_result(params["a"])


def test_a_result_is_one_number_in_any_shape():
    searcher = rm.GridSearcher({"a": [1]})
    next(searcher.suggest())
    with pytest.raises(ValueError, match="one number"):
        searcher.set_result([1.0, 2.0])
    searcher.set_result(np.array([2.0]))
    assert searcher.best() == [({"a": 1}, 2.0)]
