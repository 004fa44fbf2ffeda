"""Of a container whose size or one item is all that a step takes, the guard watches only that."""

import types

import numpy as np
import pytest

from .test_capture_guard import guard_of

ROUTES = {
    "global": "def step(): return {}",
    "closure": "step = (lambda words, rows: lambda: {})(words, rows)",
    "comprehension": "step = (lambda words, rows: lambda: [{} for _ in 'a'])(words, rows)",
    "attribute": "step = (lambda held: lambda: {})(held)",
}


def guard_over(expression, route, words, rows):
    space = {"words": words, "rows": rows, "held": types.SimpleNamespace(words=words, rows=rows)}
    if route == "attribute":
        expression = expression.replace("words", "held.words").replace("rows", "held.rows")
    exec(ROUTES[route].format(expression), space)
    return guard_of(space["step"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_vocabulary_and_a_data_set_may_be_of_any_size(route):
    words, rows = dict.fromkeys([*range(30_000), "pad"], 0), np.zeros((20_000, 1000), np.float32)
    guard = guard_over("len(words) + words['pad'] + len(rows) + rows.shape[1]", route, words, rows)
    words[5] = rows[0, 0] = 1
    assert guard.unreadable is None and guard.changed() is None


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("expression", "change"),
    [
        ("len(words)", "words['c'] = 3"),
        ("words['a']", "words['a'] = 3"),
        ("words['b'][0]", "words['b'][0] = 3"),
        ("len(words['b'])", "words['b'].append(3)"),
        ("rows.shape", "rows.resize((2, 2), refcheck=False)"),
        ("len(rows) + rows.sum()", "rows[0] = 3"),
        ("len(rows) + sum(rows)", "rows[0] = 3"),
        ("len(rows) + (lambda: rows[0])()", "rows[0] = 3"),
        ("(sum if words else len)(rows)", "rows[0] = 3"),
        ("list(map(len, [words['b']])) and max(rows)", "rows[0] = 3"),
        ("(lambda f, a: a[0])(len, rows)", "rows[0] = 3"),
        ("words['a'] + words.get('b')[0]", "words['b'] = [3]"),
        ("words['a' if not words else 'b']", "words['b'] = [3]"),
    ],
)
def test_a_change_to_what_is_taken_is_seen(expression, change, route):
    words, rows = {"a": 1, "b": [2]}, np.zeros(4)
    guard = guard_over(expression, route, words, rows)
    assert guard.changed() is None
    exec(change, {"words": words, "rows": rows})
    assert guard.changed()


@pytest.mark.parametrize(
    "code",
    [
        "def read(): return rows[0]",
        "def read(): return alias[0]",
        "def read(): return held.rows[0]",
        "def read(): return getattr(held, 'rows')[0]",
        "def read(): return globals()['rows'][0]",
        "def read(): return len(rows) + eval('rows[0]')",
        "len = sum; read = int",
    ],
)
def test_another_way_to_the_same_container_is_followed(code):
    rows = np.zeros(4)
    space = {"rows": rows, "alias": rows, "held": types.SimpleNamespace(rows=rows)}
    exec(f"def step(): return len(rows) + len(held.rows) + read()\n{code}", space)
    guard = guard_of(space["step"])
    rows[0] = 1
    assert guard.changed()
