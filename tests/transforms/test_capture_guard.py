"""The guard of a captured step sees each change that the step could see. It needs no GPU."""

import argparse
import array
import collections
import contextlib
import contextvars
import cProfile
import ctypes
import dataclasses
import enum
import functools
import gc
import importlib
import io
import itertools
import logging
import operator
import os
import random
import sys
import sysconfig
import threading
import time
import types
import weakref

import numpy as np
import pytest

import renomlike as rm
from renomlike.core.interception import intercepting
from renomlike.transforms.capture import is_check_due
from renomlike.transforms.capture.guard import Guard
from renomlike.transforms.capture.tracing import Trace
from renomlike.transforms.capture.transcript import Transcript

X = np.ones((2, 3))


def guard_of(step, *arguments):
    trace = Trace()
    with trace.following():
        step(*arguments)
    return Guard([step, *arguments], trace)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0
    other: float = 1.0


class Plain:
    scale = 1.0

    @property
    def double(self):
        return 2 * self.scale

    def __mul__(self, number):
        return self.scale * number


class Wrapped:
    scale = 1.0
    __mul__ = functools.partialmethod(lambda self, number: self.scale * number)


def setting(value):
    return lambda holder: setattr(holder, "scale", value)


def item(key, value=2.0):
    return lambda holder: holder.__setitem__(key, value)


def on_layer():
    model = rm.Sequential([rm.Dense(2)])
    model.scales = [1.0]
    return model


def module():
    made = types.ModuleType("settings")
    made.scale = 1.0
    return made


def matched(holder):
    match holder:
        case Slotted(first):
            return first


def holding(lock):
    with lock:
        pass


def numbered():
    return types.SimpleNamespace(rate0=1.0, rate1=1.0)


HOLDERS = {
    "slot": (Slotted, lambda h: h.scale, setting(2.0)),
    "class default": (Plain, lambda h: h.scale, setting(2.0)),
    "class": (lambda: type("Made", (), {"scale": 1.0}), lambda h: h().scale, setting(2.0)),
    "property": (Plain, lambda h: h.double, setting(2.0)),
    "called": (
        lambda: types.SimpleNamespace(scale=float),
        lambda h: h.scale(1),
        setting(int),
    ),
    "operator": (Plain, lambda h: h * 2, setting(2.0)),
    "wrapped operator": (Wrapped, lambda h: h * 2, setting(2.0)),
    "module": (module, lambda h: h.scale, setting(2.0)),
    "arguments": (lambda: argparse.Namespace(scale=1.0), lambda h: h.scale, setting(2.0)),
    "new attribute": (types.SimpleNamespace, lambda h: getattr(h, "scale", 1), setting(2.0)),
    "new on a class": (lambda: type("Made", (), {}), lambda h: hasattr(h, "scale"), setting(2.0)),
    "new in a module": (lambda: types.ModuleType("m"), lambda h: hasattr(h, "scale"), setting(2)),
    "new on an optimizer": (rm.Sgd, lambda h: getattr(h, "scale", 1), setting(2.0)),
    "deleted": (Slotted, lambda h: hasattr(h, "scale"), lambda h: delattr(h, "scale")),
    "pattern": (Slotted, matched, setting(2.0)),
    "new class": (Plain, lambda h: h * 2, lambda h: setattr(h, "__class__", Wrapped)),
    "new dict": (Plain, lambda h: h.scale, lambda h: setattr(h, "__dict__", {"scale": 2.0})),
    "type of a number": (Slotted, lambda h: h.scale, setting(1)),
    "sign of zero": (lambda: Slotted(0.0), lambda h: h.scale, setting(-0.0)),
    "getattr": (Slotted, lambda h, name="scale": getattr(h, name), setting(2.0)),
    "attrgetter": (Slotted, lambda h, get=operator.attrgetter("scale"): get(h), setting(2.0)),
    "built name": (
        numbered,
        lambda h: sum(getattr(h, f"rate{k}") for k in range(2)),
        lambda h: setattr(h, "rate1", 2.0),
    ),
    "vars": (numbered, lambda h: sum(vars(h).values()), lambda h: setattr(h, "rate1", 2.0)),
    "asdict": (Slotted, lambda h: dataclasses.asdict(h)["scale"], setting(2.0)),
    "deque": (lambda: collections.deque([1.0, 3.0]), lambda h: h[0], lambda h: h.rotate()),
    "set": (lambda: {1.0}, lambda h: sum(h), lambda h: h.add(2.0)),
    "long list": (lambda: [1.0] * 5000, lambda h: h[4000], item(4000)),
    "defaultdict": (lambda: collections.defaultdict(float), lambda h: h["a"], item("a")),
    "order": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda h: next(iter(h)),
        lambda h: h.move_to_end("a"),
    ),
    "UserDict": (lambda: collections.UserDict(a=1.0), lambda h: h["a"], item("a")),
    "ChainMap": (lambda: collections.ChainMap({}, {"a": 1.0}), lambda h: h["a"], item("a")),
    "large array": (lambda: np.ones(100_000), lambda h: h[-1], item(-1)),
    "strided array": (lambda: np.ones((4, 4)).T[::2], lambda h: h[1, 1], item(1)),
    "0-d array": (lambda: np.array(1.0), lambda h: float(h), item(...)),
    "object array": (
        lambda: np.array([Slotted()]),
        lambda h: h[0].scale,
        lambda h: setting(2)(h[0]),
    ),
    "Node on the host": (lambda: rm.Node([1.0]), float, lambda h: h.copy_from(np.zeros(1))),
    "reloaded": (
        lambda: lambda: 1,
        lambda h: h(),
        lambda h: setattr(h, "__code__", module.__code__),
    ),
    "default": (lambda: lambda *, a=1: a, lambda h: h(), lambda h: item("a")(h.__kwdefaults__)),
    "bytearray": (lambda: bytearray(2), lambda h: h[0], item(0, 1)),
    "list on a layer": (on_layer, lambda h: h.scales[0], lambda h: item(0)(h.scales)),
    "layer's setting": (
        lambda: rm.LeakyRelu(0.1),
        lambda h: h(-X),
        lambda h: vars(h).update(_slope=1),
    ),
    "layers": (on_layer, lambda h: h(X), lambda h: h.append(rm.tanh)),
    "inference": (lambda: rm.Dropout(0.5), lambda h: h(X), lambda h: h.set_models(inference=True)),
    "hook": (on_layer, lambda h: h(X), lambda h: h[0].add_hook(print)),
    "learning rate": (rm.Sgd, lambda h: h.lr, lambda h: setattr(h, "lr", 5.0)),
    "step count": (
        rm.Sgd,
        lambda h: h.steps,
        lambda h: rm.sum(rm.Variable([1.0])).grad().update(h),
    ),
    "context": (
        lambda: contextvars.ContextVar("c", default=1),
        lambda h: h.get(),
        lambda h: h.set(2),
    ),
    "cached object": (
        lambda: functools.lru_cache(Slotted),
        lambda h: h().scale,
        lambda h: setting(2.0)(h()),
    ),
}


@pytest.mark.parametrize("route", ["closure", "argument", "partial", "nested"])
@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_is_seen(name, route):
    make, read, change = HOLDERS[name]
    holder = make()
    nested = {"a": (collections.deque([types.SimpleNamespace(inner=holder)]),)}
    call = {
        "closure": [lambda: read(holder)],
        "argument": [read, holder],
        "partial": [functools.partial(read, holder)],
        "nested": [lambda: read(nested["a"][0][0].inner)],
    }[route]
    guard = guard_of(*call)
    assert guard.unreadable is None and guard.changed() is None
    change(holder)
    assert guard.changed() is not None


def test_weak_references_and_the_environment_are_followed(monkeypatch):
    holder = Plain()
    reference = weakref.ref(holder)
    guards = guard_of(lambda: reference().scale), guard_of(lambda: os.environ.get("SCALE"))
    assert [guard.changed() for guard in guards] == [None, None]
    holder.scale = 2.0
    monkeypatch.setenv("SCALE", "2")
    assert all(guard.changed() for guard in guards)


def test_the_death_of_a_weakly_held_object_is_seen():
    holder = Plain()
    reference = weakref.ref(holder)
    guard = guard_of(lambda: reference() is None)
    del holder
    gc.collect()
    assert guard.changed()


def test_the_change_is_named():
    settings = Slotted()
    guard = guard_of(lambda: settings.scale)
    settings.scale = 2.0
    assert guard.changed() == "Slotted.scale"


def test_code_is_not_ours_by_its_name_alone():
    space = {"__name__": "renomlike.mine", "__package__": "renomlike", "SCALE": 1}
    exec("def scale(): return SCALE", space)
    guard = guard_of(space["scale"])
    space["SCALE"] = 2
    assert guard.changed() == "SCALE"


@pytest.mark.parametrize("folder", ["/home/me/project", sysconfig.get_path("purelib")])
def test_where_a_package_lies_makes_no_difference(folder, tmp_path, monkeypatch):
    made = types.ModuleType("renomlike_extras")
    made.__file__, made.__package__ = f"{folder}/renomlike_extras/__init__.py", made.__name__
    text = "SCALE = UNUSED = 1\ndef scale(): return SCALE\ndef other(): return UNUSED"
    exec(compile(text, made.__file__, "exec"), vars(made))
    monkeypatch.setitem(sys.modules, made.__name__, made)

    def step():
        import renomlike_extras

        return renomlike_extras.scale()

    guard = guard_of(step)
    made.UNUSED = 2
    assert guard.changed() is None
    importlib.import_module(made.__name__).SCALE = 2
    assert guard.changed() == "SCALE"


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (itertools.count(), next),
        (iter([1, 2]), next),
        ((n for n in (1, 2)), next),
        (ctypes.c_double(), lambda h: h.value),
        (io.StringIO(), lambda h: h.write("a")),
        (array.array("d", [1]), lambda h: h[0]),
        (dict.fromkeys(range(100_000)), lambda h: h[7]),
        (np.zeros(1 << 27, np.uint8), lambda h: h[7]),
        (threading.Lock(), lambda h: h.locked()),
        (threading.RLock(), holding),
        (None, lambda h: print()),
        (None, lambda h: time.perf_counter()),
    ],
)
def test_what_cannot_be_read_is_reported(holder, read):
    assert guard_of(lambda: read(holder)).unreadable


def test_state_behind_a_compiled_property_is_not_passed_over():
    series = pytest.importorskip("pandas").Series([1.0])
    guard = guard_of(lambda: series[0])
    series[0] = 2.0
    assert guard.unreadable or guard.changed()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random,
        lambda: random,
        np.random.default_rng,
        random.Random,
        np.random.RandomState,
    ],
)
def test_random_draws_are_seen(make):
    source = make()
    guard = guard_of(lambda: source.random())
    assert guard.unreadable is None and not guard.drew_numbers()
    source.random()
    assert guard.drew_numbers()


class Mode(enum.Enum):
    PLAIN = 1


class Cube(rm.Op):
    @staticmethod
    def forward(xp, x):
        return x**3

    @staticmethod
    def gradients(xp, dy, y, x):
        return (lambda: 3 * x**2 * dy,)


@contextlib.contextmanager
def training(model):
    with model.train():
        yield


class Experiment:
    """An ordinary program, with much around it that its step does not read."""

    def __init__(self):
        self.model = rm.Sequential([rm.Dense(4), rm.BatchNormalize(), rm.relu, rm.Dense(3)])
        self.model.vocabulary = dict.fromkeys(range(500_000))
        self.opt = rm.Adam(schedule=rm.CosineSchedule(100))
        self.batches, self.history, self.epoch = itertools.repeat(X), [], 0
        self.steps, self.lr, self.mode, self.verbose = 2, 0.1, Mode.PLAIN, False
        self.log = logging.getLogger("experiment")
        self.log.debug("ready")
        self.train, self.values = iter(range(9)), []  # Names that are also those of methods.

    def step(self):
        with training(self.model), np.errstate(all="ignore"):
            y = self.model(X * np.linspace(0, np.pi, 3) + np.eye(2, 3))
            for _ in range(self.steps if self.mode is Mode.PLAIN else 0):
                y = Cube(np.tanh(y)) * self.lr
            loss = np.mean(np.stack([y, y])) + sum(map(rm.sum, self.model.parameters().values()))
        if self.verbose:
            print(loss)
        self.log.debug("step")
        loss.grad().update(self.opt)


@np.errstate(over="raise")
def test_an_ordinary_step_leaves_its_guard_alone_and_little_is_watched():
    run = Experiment()
    guard = guard_of(run.step)
    assert guard.unreadable is None
    for run.epoch in range(3):
        run.step()
        run.history.append(next(run.batches))
        run.values.append(next(run.train))
        run.opt._lr, run.lr = 0.5, float("0.1")
        assert guard.changed() is None and not guard.drew_numbers()
    assert len(guard._places) < 400


def test_code_that_ran_only_later_is_noticed():
    calls = [lambda: 1, lambda: 2]
    choice = iter(calls).__next__

    def step():
        return choice()() + calls.count(None)

    guard, later = guard_of(step), Trace()
    with later.following():
        step()
    assert guard.missed_code(later)


def test_a_profiler_goes_on_afterwards():
    def after():
        pass

    with cProfile.Profile() as profile:
        guard_of(lambda: None)
        after()
    assert after.__code__ in [entry.code for entry in profile.getstats()]


@pytest.mark.parametrize(
    ("other", "shown"),
    [
        (lambda a, b: rm.sum(a * 2.0 + b, axis=0), None),
        (lambda a, b: rm.sum(a * 3.0 + b, axis=0), "3.0"),
        (lambda a, b: rm.sum(a * 2.0 + b, axis=1), "Sum"),
        (lambda a, b: rm.sum(a * 2.0 + a, axis=0), "Add"),
        (lambda a, b: a * 2.0 + b, "return"),
    ],
)
def test_transcripts_tell_runs_apart(other, shown):
    def transcribe(step):
        with intercepting(transcript := Transcript()):
            transcript.finish(step(rm.Node(np.eye(2)), rm.Node(np.eye(2))))
        return transcript

    difference = transcribe(other).difference(transcribe(lambda a, b: rm.sum(a * 2.0 + b, axis=0)))
    assert difference is None if shown is None else shown in difference and __file__ in difference


def test_checks_come_early_and_then_at_least_every_thousandth_call():
    due = [call for call in range(1, 10_000) if is_check_due(call)]
    assert due[:3] == [4, 16, 64] and max(np.diff(due)) <= 1000


def test_the_history_that_a_cell_keeps_is_a_result_and_no_change():
    cell = rm.Lstm(2)

    def step():
        cell.truncate()
        with cell.train():
            rm.sum(cell(X)).grad()

    guard = guard_of(step)
    step()
    assert "Lstm._first" in [place.name for place in guard.stored()]


def test_a_cell_is_left_alike_by_inference_and_by_training():
    cell = rm.Lstm(2)
    guard = guard_of(lambda: (cell.truncate(), cell(X)))
    assert "Lstm._first" in [place.name for place in guard.holding_results()]
