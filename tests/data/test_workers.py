"""Worker processes."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import renomlike as rm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its data sets need fork")


class Made:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 9

    def __getitem__(self, row):
        return self.make(row), row


@pytest.fixture(autouse=True)
def _nothing_is_left():
    threads = threading.active_count()
    yield
    assert not multiprocessing.active_children() and threading.active_count() == threads


def passes(data, shuffle=True):
    np.random.seed(0)
    return [[x.tolist() for x, _ in data.batch(2, shuffle)] for _ in range(2)]


@pytest.mark.parametrize("transform", [None, lambda x, y, rng: (x + rng.random(), y)])
def test_workers_change_no_batch(transform):
    alone, shared = (rm.NdarrayDistributor(Made(float), None, transform, workers=n) for n in (0, 2))
    assert passes(alone) == passes(shared)


@pytest.mark.parametrize("shuffle", [False, True])
def test_global_generators_differ_by_batch_and_pass_but_follow_the_seed(shuffle):
    made = Made(lambda row: [np.random.rand(), random.random()])
    one, three = (passes(rm.NdarrayDistributor(made, workers=n), shuffle) for n in (1, 3))
    assert one == three
    assert len(np.unique(np.concatenate(sum(one, [])))) == 2 * 9 * 2


class Odd(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "error", "pattern"),
    [
        (lambda: open("no/such.png"), FileNotFoundError, "(?s)row 5 of the Made.*in __getitem__"),  # noqa: SIM115
        (lambda: throw(Odd("it", "broken")), RuntimeError, "Odd: it is broken"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            RuntimeError,
            "batch 3 ended with status -9",
        ),
        (lambda: threading.Lock(), TypeError, "pickle"),
    ],
)
def test_a_failure_comes_at_its_batch_with_its_cause(fail, error, pattern):
    seen = []
    data = rm.NdarrayDistributor(Made(lambda row: fail() if row == 5 else row), workers=2)
    with pytest.raises(error, match=pattern):
        for _, rows in data.batch(2, False):
            seen += rows.tolist()
    assert seen == [0, 1, 2, 3]


def test_leaving_the_loop_ends_workers_that_hang():
    data = rm.NdarrayDistributor(Made(lambda row: row and time.sleep(600)), workers=2)
    for _ in data.batch(1, False):
        assert len(multiprocessing.active_children()) == 2
        break
