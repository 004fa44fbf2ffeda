"""Nested arguments."""

from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass

from renomlike.base import trees

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True, slots=True)
class Box:
    item: object


def tree(a, b, c, d):
    return {"x": [Pair(a, "text")], "y": (Box(deque([b])), OrderedDict(z=c)), "w": d}


def test_every_kind_of_container_is_taken_apart_and_built_again():
    given = tree(1, 2, 3, 4)
    assert trees.leaves(given, int) == [1, 2, 3, 4]
    assert trees.unflatten(given, [5, 6, 7, 8], int) == tree(5, 6, 7, 8)
    assert given == tree(1, 2, 3, 4)


def test_structure_tells_containers_and_keys_apart():
    assert trees.structure(tree(1, 2, 3, 4)) == trees.structure(tree(5, 6, 7, 8))
    others = [1, 2], (1, 2), Pair(1, 2), {"a": 1, "b": 2}, {"a": 1, "c": 2}, [[1], 2]
    assert len(set(map(trees.structure, others))) == len(others)


def test_a_container_inside_itself_is_a_leaf():
    loop = [1]
    loop.append(loop)
    assert trees.leaves(loop, int) == [1]
