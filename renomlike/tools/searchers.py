"""Searching a grid of hyperparameters for the lowest result."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..base.checks import is_integer
from ..core import to_value

Point = tuple[int, ...]
"""One position in each parameter's list."""

_MOST_CANDIDATES = 2000
_LENGTH_SCALES = (0.2, 0.4, 0.8, 1.6)
_NOISE = 1e-3
_OPTIMISM = 2.0  # Standard deviations below the predicted result.


class Searcher:
    """What the searchers share. Loop over ``suggest()``, and call `set_result` for each trial.

    Args:
        parameters: For each name, the list of values to choose from.
    """

    def __init__(self, parameters: Mapping[str, Iterable[Any]]) -> None:
        self._choices: dict[str, list[Any]] = {}
        for name, values in parameters.items():
            listed = isinstance(values, Iterable) and not isinstance(values, str)
            self._choices[name] = list(values) if listed else []
            if not self._choices[name]:
                raise ValueError(
                    f"{type(self).__name__}: {name!r} is {values!r}; give a list of one or more "
                    "values to try"
                )
        self._sizes = [len(values) for values in self._choices.values()]
        self._results: dict[Point, float] = {}
        self._tried: set[Point] = set()
        self._current: Point | None = None

    def __len__(self) -> int:
        """The number of combinations."""
        return math.prod(self._sizes)

    def _values(self, point: Point) -> dict[str, Any]:
        pairs = zip(self._choices.items(), point, strict=True)
        return {name: values[position] for (name, values), position in pairs}

    def _grid(self) -> Iterator[Point]:
        return itertools.product(*map(range, self._sizes))

    def _offer(self, point: Point) -> dict[str, Any]:
        self._current = point
        self._tried.add(point)
        return self._values(point)

    def set_result(self, result: object) -> None:
        """Record the score of the latest suggestion. Lower is better, and NaN is worst."""
        if self._current is None:
            raise ValueError(
                f"{type(self).__name__}: nothing has been suggested yet; call set_result inside "
                "`for params in searcher.suggest()`"
            )
        if len(self._tried) > 1 and self._results.keys() == {self._current}:
            raise ValueError(
                f"{type(self).__name__}: set_result scores only the latest suggestion, which has "
                "its score while the earlier ones have none; loop over suggest() itself, not a list"
            )
        score = np.asarray(to_value(result))
        if score.size != 1 or result is None:
            raise ValueError(f"set_result: give one number, such as a mean loss, not {result!r}")
        self._results[self._current] = float(score.item())

    def best(self, num: int = 3) -> list[tuple[dict[str, Any], float]]:
        """Up to ``num`` pairs of parameters and result, lowest first."""
        ranked = sorted(self._results.items(), key=lambda item: (math.isnan(item[1]), item[1]))
        return [(self._values(point), result) for point, result in ranked[:num]]


class GridSearcher(Searcher):
    """Tries every combination.

    Example:
        >>> searcher = rm.GridSearcher({"a": [1, 2, 3], "b": [-1, 1]})
        >>> for params in searcher.suggest():
        ...     searcher.set_result(params["a"] * params["b"])
        >>> searcher.best(1)
        [({'a': 3, 'b': -1}, -3.0)]
    """

    def suggest(self) -> Iterator[dict[str, Any]]:
        """Each combination in turn; the last parameter changes fastest."""
        return map(self._offer, self._grid())


class RandomSearcher(Searcher):
    """Tries combinations drawn from ``np.random``, none of them twice.

    Example:
        >>> len(list(rm.RandomSearcher({"a": range(100)}).suggest(max_iter=4)))
        4
    """

    def suggest(self, max_iter: int = 10) -> Iterator[dict[str, Any]]:
        """``max_iter`` new combinations, or as many as are left. Call it again for more."""
        if not is_integer(max_iter, 0):
            raise ValueError(f"suggest: max_iter must be a whole number from 0, not {max_iter!r}")
        left = math.prod(self._sizes) - len(self._tried)
        return (self._offer(self._choose()) for _ in range(min(max_iter, left)))

    def _choose(self) -> Point:
        while True:
            point = tuple(int(np.random.randint(size)) for size in self._sizes)
            if point not in self._tried:
                return point


class BayesSearcher(RandomSearcher):
    """Tries three combinations at random, then those that a Gaussian process finds promising.

    It picks the lowest lower confidence bound. Numbers count as near if they are neighbours in
    sorted order, so a list such as ``[1e-4, 1e-3, 1e-2]`` is evenly spaced; other values are
    simply equal or not.

    Example:
        >>> searcher = rm.BayesSearcher({"a": range(100)})
        >>> for params in searcher.suggest(max_iter=15):
        ...     searcher.set_result((params["a"] - 30) ** 2)
        >>> abs(searcher.best(1)[0][0]["a"] - 30) <= 2
        True
    """

    def _distances(self, some: list[Point], others: list[Point]) -> np.ndarray:
        """Squared distances, in which each parameter spans 1."""
        total = np.zeros((len(some), len(others)))
        columns = zip(self._choices.values(), np.transpose(some), np.transpose(others), strict=True)
        for values, a, b in columns:
            if all(isinstance(value, Real) for value in values):
                ranks = np.argsort(np.argsort(values)) / max(len(values) - 1, 1)
                total += (ranks[a, None] - ranks[b]) ** 2
            else:
                total += a[:, None] != b
        return total

    def _choose(self) -> Point:
        draw, scores = super()._choose, np.array(list(self._results.values()))
        finite = scores[np.isfinite(scores)]
        if len(finite) < 3:
            return draw()
        if math.prod(self._sizes) <= _MOST_CANDIDATES:
            candidates = [point for point in self._grid() if point not in self._tried]
        else:
            candidates = [draw() for _ in range(_MOST_CANDIDATES)]
        scores = np.nan_to_num(scores, nan=finite.max(), posinf=finite.max(), neginf=finite.min())
        scores = (scores - scores.mean()) / (scores.std() or 1)
        known = list(self._results)
        apart = self._distances(known, known)

        def covariance(scale: float) -> np.ndarray:
            return np.exp(-apart / (2 * scale**2)) + _NOISE * np.eye(len(known))

        def misfit(scale: float) -> float:  # Twice the negative log likelihood.
            matrix = covariance(scale)
            return scores @ np.linalg.solve(matrix, scores) + np.linalg.slogdet(matrix)[1]

        scale = min(_LENGTH_SCALES, key=misfit)
        near = np.exp(-self._distances(known, candidates) / (2 * scale**2))
        weights = np.linalg.solve(covariance(scale), near)
        spread = np.sqrt(np.maximum(1 - (weights * near).sum(0), 0))
        return candidates[np.argmin(scores @ weights - _OPTIMISM * spread)]
