"""Values recorded from ReNom 2.7.5, replayed through its import paths.

The recordings are not part of the project. Set RENOMLIKE_GOLDEN to the folder that holds them.
"""

import contextlib
import importlib
import json
import operator
import os
from pathlib import Path

import numpy as np
import pytest

from renomlike import compat

compat.install()
rm = importlib.import_module("renom")

FOLDER = os.environ.get("RENOMLIKE_GOLDEN")
pytestmark = pytest.mark.skipif(not FOLDER, reason="RENOMLIKE_GOLDEN is not set")


def read(name):
    return json.loads(Path(FOLDER, name).read_text(encoding="utf-8"))


CASES = read("renom-cases.json")["cases"] if FOLDER else []
INPUTS = {
    "variable": lambda value: rm.Variable(np.array(value)),
    "array": lambda value: np.array(value, np.float64),
    "bool": lambda value: np.array(value, bool),
    "number": lambda value: value,
}


def decode(value):
    if isinstance(value, list):
        return tuple(map(decode, value))
    if isinstance(value, dict):
        return slice(*value["slice"]) if "slice" in value else np.array(value["index"])
    return value


def keywords(spec, field="kwargs"):
    return {name: decode(value) for name, value in spec.get(field, {}).items()}


def find(case):
    name = case["name"]
    if name.startswith("operator."):
        return getattr(operator, name.removeprefix("operator."))
    if name == ".T":
        return operator.attrgetter("T")
    if name.startswith("."):
        return lambda x, *args: getattr(x, name[1:])(*args)
    module = importlib.import_module(f"renom.{case['module']}") if "module" in case else rm
    return getattr(module, name)


def build(case, *inputs):
    return find(case)(*inputs, *decode(case.get("args", [])), **keywords(case))


def load_params(layer, params, x):
    if not layer.params:
        layer.weight_initiallize(x.shape[1:])
    shapes = {name: np.shape(value) for name, value in params.items()}
    assert {name: node.shape for name, node in layer.params.items()} == shapes
    for name, value in params.items():
        layer.params[name] = rm.Variable(np.array(value))


def call(case, layer, inputs):
    if case["kind"] == "function":
        return [build(case, *inputs)]
    if case["kind"] == "recurrent":
        return [layer(x) for x in inputs]
    if "pool" in case:
        inputs = [build(case["pool"])(*inputs)] * case["pool"]["times"]
    return [layer(*inputs, **keywords(case, "call_kwargs"))]


def optimize(case, w):
    optimizer = build(case)
    for step, gradient in enumerate(case["upstream"]):
        rm.sum(w * np.array(gradient)).grad().update(optimizer)
        yield f"value.{step}", w.as_ndarray()


def replay(case, inputs):
    layer = None if case["kind"] == "function" else build(case)
    params = case.get("params", {})
    if params:
        load_params(layer, params, inputs[0])
    if case.get("inference"):
        layer.set_models(inference=True)
    with layer.train() if params else contextlib.nullcontext():
        outputs = call(case, layer, inputs)
    yield from ((f"output.{i}", y) for i, y in enumerate(outputs))
    if "upstream" in case:
        pairs = zip(outputs, case["upstream"], strict=True)
        grads = sum(rm.sum(y * np.array(dy)) for y, dy in pairs if dy is not None).grad()
        yield from ((f"grad.input.{i}", grads.get(x, None)) for i, x in enumerate(inputs))
        yield from ((f"grad.param.{name}", grads.get(layer.params[name], None)) for name in params)
    if "then" in case:
        for batch in case["then"]["train"]:
            with layer.train():
                layer(np.array(batch))
        layer.set_models(inference=True)
        yield "inference_output", layer(np.array(case["then"]["infer"]))


def test_no_case_is_left_out():
    assert len({case["id"] for case in CASES}) == 121


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_recorded_case(case, device, float64):
    inputs = [INPUTS[entry["as"]](entry["value"]) for entry in case["inputs"]]
    results = dict(optimize(case, *inputs) if case["kind"] == "optimizer" else replay(case, inputs))
    assert case["expect"]
    for label, value in case["expect"].items():
        actual, expected = np.asarray(rm.to_value(results[label])), np.array(value)
        if label.startswith("grad") and expected.shape == (1, *actual.shape):
            expected = expected[0]  # ReNom leaves a batch axis on some gradients.
        assert actual.shape == expected.shape, label
        np.testing.assert_allclose(
            actual, expected, case["tol"], case["tol"], equal_nan=False, err_msg=label
        )


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_a_network_saved_by_renom_gives_its_output(device, precision):
    rm.config.set(precision=precision)
    record = read("convnet.json")
    model = rm.Sequential([build(layer) for layer in record["architecture"]["layers"]])
    model.load(str(Path(FOLDER, record["weights"])))
    model.set_models(inference=True)
    y = model(np.array(record["input"]))
    assert y.dtype == precision
    np.testing.assert_allclose(y.as_ndarray(), record["output"], record["tol"], record["tol"])
