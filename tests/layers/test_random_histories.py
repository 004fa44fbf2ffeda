"""Random models go through random sequences of training, freezing, copying, casting and files.

The reference is a dict of NumPy arrays and a list of the layers in the order in which they run.
Use ``--hypothesis-profile=long`` for a long run.
"""

import copy
import pickle
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import renomlike as rm

from ..helpers import assert_close

WIDTH, RATE, MOMENTUM, EPSILON = 2, 0.05, 0.5, 0.1
WEIGHTS = {"dense": "wb", "tied": "wb", "fixed": "wb", "norm": "wb", "gain": "g"}
HOLDERS = "sequential", "attributes", "list", "dict"

plans = st.recursive(
    st.sampled_from([*WEIGHTS, "again"]),
    lambda inner: st.tuples(st.sampled_from(HOLDERS), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=5,
).map(lambda plan: ("attributes", ["dense", plan, "again"]))


class Gain(rm.Model):
    def __init__(self):
        self.held = ({"g": rm.Variable(np.random.rand(WIDTH) + 1)},)

    def forward(self, x):
        return x * self.held[0]["g"]


class Holder(rm.Model):
    def __init__(self, style, layers):
        self.style, self.count = style, len(layers)
        if style == "attributes":
            vars(self).update({f"a{k}": layer for k, layer in enumerate(layers)})
        else:
            self.items = layers if style == "list" else dict(enumerate(layers))

    def __getitem__(self, k):
        return getattr(self, f"a{k}") if self.style == "attributes" else self.items[k]

    def forward(self, x):
        for k in range(self.count):
            x = self[k](x)
        return x


@dataclass(frozen=True)
class Use:
    """One call of a layer: which layer it is, and a way to it from the root."""

    number: int
    kind: str
    route: tuple
    name: str

    def layer(self, model, depth=None):
        for k in self.route[:depth]:
            model = model[k]
        return model

    def key(self, weight):
        return (0 if self.kind == "tied" and weight == "w" else self.number), weight

    def node(self, model, weight):
        layer = self.layer(model)
        return layer.held[0]["g"] if weight == "g" else layer.params[weight]


def build(plan, sized=True):
    """The model and its calls. Unless it is ``sized``, its weights and ties are left to a load."""
    layers, uses, size = [], [], (WIDTH,) if sized else None

    def make(plan, route, name):
        if not isinstance(plan, str):
            style, inner = plan
            prefix = {"sequential": "l", "attributes": "a"}.get(style, "items.")
            made = [make(p, (*route, k), f"{name}.{prefix}{k}") for k, p in enumerate(inner)]
            return rm.Sequential(made) if style == "sequential" else Holder(style, made)
        if plan == "gain":
            layers.append((plan, Gain()))
        elif plan == "norm":
            layers.append((plan, rm.BatchNormalize(size, MOMENTUM, epsilon=EPSILON)))
        elif plan != "again":
            layers.append((plan, rm.Dense(WIDTH, size)))
        number = len(uses) % len(layers) if plan == "again" else len(layers) - 1
        kind, layer = layers[number]
        if sized and plan == "tied":
            layer.params.w = layers[0][1].params.w
        if sized and plan == "fixed":
            layer.params.b = rm.constant(np.random.rand(1, WIDTH))
        uses.append(Use(number, kind, route, name[1:]))
        return layer

    model = make(plan, (), "")
    layers.clear()  # `make` is in a cycle, and an optimizer must see these weights go.
    return model, uses


@dataclass
class Reference:
    uses: list
    values: dict = field(default_factory=dict)  # Weights and statistics, by number and letter.
    velocities: dict = field(default_factory=dict)
    frozen: set = field(default_factory=set)  # The keys of weights, and the numbers of layers.
    dtype: str = "float32"

    def keys(self, uses):
        return {use.key(weight) for use in uses for weight in WEIGHTS[use.kind]}

    def trained(self):
        constants = {use.key("b") for use in self.uses if use.kind == "fixed"}
        return self.keys(self.uses) - constants - self.frozen

    def run(self, x, changed=(), inference=False):
        """The output, and the statistics afterwards. Values may have a leading axis."""
        values, recorded = self.values | dict(changed), False
        for use in self.uses:
            w, b = (values.get(use.key(weight)) for weight in WEIGHTS[use.kind].ljust(2))
            recorded = recorded or bool(self.keys([use]) & self.trained())
            if use.kind != "norm":
                x = x * w if use.kind == "gain" else x @ w + b
                continue
            mean, variance = (values.get(use.key(name), 0) for name in "mv")
            frozen = use.number in self.frozen
            if not (inference or (frozen and use.key("m") in values)):
                old, mean = (mean, variance), x.mean(-2, keepdims=True)
                variance = ((x - mean) ** 2).mean(-2, keepdims=True)
                new = mean, variance * x.shape[-2] / (x.shape[-2] - 1)
                for name, before, now in zip("mv", old, new, strict=True):
                    if recorded and not frozen:
                        values[use.key(name)] = before + MOMENTUM * (now - before)
            x = w * (x - mean) / np.sqrt(variance + EPSILON) + b
        return x, values

    def gradient(self, x, key):
        """By complex steps, which are exact."""
        value = self.values[key]
        steps = 1e-30j * np.eye(value.size).reshape(value.size, -1, WIDTH)
        y, _ = self.run(x, {key: value + steps})
        return np.tanh(y).sum((-2, -1)).imag.reshape(value.shape) / 1e-30

    def train(self, x, spared):
        gradients = {key: self.gradient(x, key) for key in self.trained() - spared}
        norm = np.sqrt(sum(np.sum(g * g) for g in gradients.values()))
        _, self.values = self.run(x)
        for key, g in gradients.items():
            velocity = MOMENTUM * self.velocities.get(key, 0) + RATE * g / max(norm, 1)
            self.values[key], self.velocities[key] = self.values[key] - velocity, velocity


class History:
    """A model and its reference. Each ``do_`` method does one thing to both."""

    def __init__(self, plan, folder, draw):
        self.plan, self.path, self.draw = plan, folder / "file", draw
        self.model, self.uses = build(plan)
        self.opt, self.expected = self.optimizer(), Reference(self.uses)
        self.expected.values = self.read(self.model)

    def optimizer(self):
        return rm.LossScaler(rm.Sgd(RATE, MOMENTUM, nesterov=False, clip_norm=1), initial_scale=4)

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def read(self, model):
        values = {}
        for use in self.uses:
            for weight in WEIGHTS[use.kind]:
                values[use.key(weight)] = use.node(model, weight).as_ndarray().astype(float)
            if np.any(getattr(layer := use.layer(model), "_mov_std", 0)):  # A mean may be just 0.
                for letter, value in ("m", layer._mov_mean), ("v", layer._mov_std):
                    values[use.key(letter)] = value.as_ndarray().astype(float)
        return values

    def part(self):
        """A layer or holder, its name by any of its routes, and the calls inside it."""
        use = self.choose(*self.uses)
        depth = self.draw(st.integers(1, len(use.route)))
        steps = use.name.replace("items.", "items/").split(".")[:depth]
        inside = [each for each in self.uses if each.route[:depth] == use.route[:depth]]
        return use.layer(self.model, depth), ".".join(steps).replace("/", "."), inside

    def check(self, tolerance):
        found, expected = self.read(self.model), self.expected
        assert found.keys() == expected.values.keys()
        for key, value in expected.values.items():
            assert_close(found[key], value, tolerance)
        expected.values = found  # Rounding errors do not add up.
        nodes = {id(use.node(self.model, w)) for use in self.uses for w in WEIGHTS[use.kind]}
        parameters = self.model.parameters().values()
        assert len(nodes) == len(expected.keys(self.uses)) and nodes == set(map(id, parameters))
        assert {node.dtype.name for node in parameters} == {expected.dtype}

    def loss(self, x):
        with self.model.train():
            return rm.sum(np.tanh(self.model(x)))

    def do_train(self):
        x, (layer, _, inside) = np.random.randn(4, WIDTH), self.part()
        if self.choose(True, False):
            layer, inside = rm.Model(), []
        grads = self.opt.scale(self.loss(x)).grad()
        for use in self.uses:
            for weight in WEIGHTS[use.kind]:
                reached = grads.get(use.node(self.model, weight), None) is not None
                assert reached == (use.key(weight) in self.expected.trained())
        if self.expected.trained():
            with layer.prevent_update():
                grads.update(self.opt)
        self.expected.train(x, self.expected.keys(inside))
        return 1e-4 if self.expected.dtype == "float32" else 1e-9

    def do_overflow(self):
        if self.expected.trained():
            with np.errstate(all="ignore"):
                self.opt.scale(self.loss(np.full((4, WIDTH), np.nan))).grad().update(self.opt)

    def do_predict(self):
        x = np.random.randn(3, WIDTH)
        self.model.set_models(inference=True)
        assert_close(self.model(x), self.expected.run(x, inference=True)[0], 1e-3)
        self.model.set_models(inference=False)

    def do_freeze(self):
        (layer, name, inside), action = self.part(), self.choose("freeze", "unfreeze")
        chosen = self.expected.keys(inside) | {use.number for use in inside}
        way = self.choose("name", "layer", "pattern", "all")
        if way == "pattern":
            name, chosen = "*.w", {key for key in self.expected.values if key[1] == "w"}
        elif way == "all":
            layer, chosen = self.model, self.expected.keys(self.uses) | set(range(len(self.uses)))
        getattr(self.model, action)(name) if way in ("name", "pattern") else getattr(
            layer, action
        )()
        frozen = self.expected.frozen
        self.expected.frozen = frozen | chosen if action == "freeze" else frozen - chosen

    def do_cast(self):
        expected, weights = self.expected, self.expected.keys(self.uses)
        for dtype in (
            self.choose("float16", "bfloat16", "float64"),
            self.choose("float32", "float64"),
        ):
            self.model.astype(dtype)
            expected.values |= {k: expected.values[k].astype(dtype).astype(float) for k in weights}
            wide = "float64" if dtype == "float64" else "float32"
            for key in expected.values.keys() - weights:  # Statistics keep at least 32 bits.
                expected.values[key] = expected.values[key].astype(wide).astype(float)
            if dtype != expected.dtype:
                expected.dtype, expected.velocities = dtype, {}

    def do_duplicate(self):
        duplicate = self.choose(copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair)))
        self.model, self.opt = duplicate((self.model, self.opt))

    def transfer(self, source, target, **part):
        way = self.choose("hdf5", "safetensors", *([] if part else ["copy_params"]))
        saved, loaded = self.choose((part, part), ({}, part))
        if way == "copy_params":
            target.copy_params(source)
        elif way == "hdf5":
            source.save(self.path, **saved)
            target.load(self.path, **loaded)
        else:
            rm.save_safetensors(self.path, source, **saved)
            rm.load_safetensors(self.path, target, **loaded)

    def fresh(self):
        model, _ = build(self.plan, sized := self.choose(True, False))
        return model.astype(self.expected.dtype) if sized or model.parameters() else model

    def do_move(self):
        """Into a new model, which has neither the freezing nor the optimizer's state."""
        with rm.config.using(precision=np.dtype(self.expected.dtype).type):
            self.transfer(self.model, model := self.fresh())
        self.model, self.expected.frozen, self.expected.velocities = model, set(), {}

    def do_resume(self):
        rm.save_checkpoint(self.path, self.model, self.opt)
        self.model, self.opt = self.fresh(), self.optimizer()
        with rm.config.using(precision=np.dtype(self.expected.dtype).type):
            rm.load_checkpoint(self.path, self.model, self.opt)

    def do_overwrite(self):
        """With all or part of another model's values. The freezing and the optimizer stay."""
        source, _ = build(self.plan)
        with source.train():
            source(np.random.randn(4, WIDTH))
        (_, name, inside), part = self.part(), self.choose("only", "skip", None)
        numbers = {use.number for use in inside}
        taken = [
            use for use in self.uses if not part or (use.number in numbers) == (part == "only")
        ]
        self.transfer(source, self.model, **({part: name} if part else {}))
        new = self.read(source)
        keys = {use.key(letter) for use in taken for letter in "wbgmv"}
        self.expected.values |= {key: new[key] for key in keys & new.keys()}


ACTIONS = [name for name in vars(History) if name.startswith("do_")] + ["do_train", "do_freeze"] * 2


@pytest.mark.filterwarnings("error::UserWarning", "ignore:.*(frozen before|starts afresh)")
@given(plans, st.lists(st.sampled_from(ACTIONS), min_size=4, max_size=10), st.data())
def test_a_model_keeps_step_with_the_reference(device, tmp_path, plan, actions, data):
    np.random.seed(data.draw(st.integers(0, 999)))
    history = History(plan, tmp_path, data.draw)
    for action in [*actions, "do_train", "do_predict"]:
        note(action)
        history.check(getattr(history, action)() or 0)
