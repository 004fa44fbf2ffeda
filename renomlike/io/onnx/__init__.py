"""ONNX export: `trace` runs the model, `ops` converts each op, `writer` frees the batch size."""

import os
from collections.abc import Iterator
from itertools import islice, zip_longest

import numpy as np

from ...base import frames
from ...base.packages import require
from ...core import to_value
from ...layers.model import Model
from .. import atomic
from .graph import Graph, Operand
from .trace import at_inference, trace
from .writer import Writer, require_same

# Two sizes determine how a shape depends on the batch size, and the third checks it.
_BATCH_SIZES = (2, 3, 5)
_IDS_AT_EACH_END, _MOST_PROBES = 128, 16


def _examples(x: Operand, free_batch: bool) -> list[np.ndarray]:
    examples = [
        frames.values_of(each) if hasattr(each, "iloc") else np.asarray(to_value(each))
        for each in (x if isinstance(x, tuple) else (x,))
    ]
    if not examples or any(each.dtype.kind not in "fiub" for each in examples):
        raise TypeError("export_onnx: x must be an array of numbers, or a tuple of such arrays")
    lengths = {len(each) if each.ndim else 0 for each in examples}
    if free_batch and (len(lengths) > 1 or 0 in lengths):
        raise ValueError(
            f"export_onnx: the inputs are {[each.shape for each in examples]}; give them one batch "
            "of at least one sample on axis 0, or pass free_batch=False"
        )
    return examples


def _batch(example: np.ndarray, size: int, disturb: bool) -> np.ndarray:
    """Other values expose a constant that is really a function of the input."""
    batch = example[np.arange(size) % len(example)]
    if disturb and batch.dtype.kind == "f":
        return batch + np.random.default_rng(size).uniform(0, 1, batch.shape)
    return batch


def _unlike(example: np.ndarray, rows: int | None) -> Iterator[np.ndarray]:
    """Other values for an input.

    The first differ from the example's in sign and in being 0. Ids then go through both ends of a
    table of so many ``rows``, where those for padding usually are.
    """
    if example.dtype.kind == "f" and not (rows and (example == np.rint(example)).all()):
        yield np.random.default_rng(0).standard_normal(example.shape)
        return
    yield (example == 0).astype(example.dtype)
    if rows and example.size:
        ends = (n for k in range(min(rows, _IDS_AT_EACH_END)) for n in (k, rows - 1 - k))
        ids = list(dict.fromkeys(ends))
        for start in range(0, len(ids), example.size):
            yield np.resize(ids[start:], example.shape).astype(example.dtype)


def _refuse_frozen_values(model: Model, examples: list[np.ndarray], graph: Graph) -> None:
    """Nothing in the file may change with the example's values."""
    probes = zip_longest(*(_unlike(x, graph.table_rows) for x in examples))
    for probe in islice(probes, _MOST_PROBES):
        inputs = [x if y is None else y for x, y in zip(examples, probe, strict=True)]
        try:
            other = trace(model, inputs)
        except (ValueError, IndexError):
            continue  # Made-up inputs need not suit the model, such as the id 1 for one row.
        require_same(graph, other)


def _at_several_sizes(model: Model, examples: list[np.ndarray], own: Graph) -> dict[int, Graph]:
    """The graphs that free the batch size, by that size. ``own`` is the example's."""
    graphs, disturb = {}, own.table_rows is None
    for size in _BATCH_SIZES:
        try:
            graphs[size] = trace(model, [_batch(x, size, disturb) for x in examples])
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"export_onnx: the model fails on a batch of {size} ({error}); take the "
                "batch size from the input, or pass free_batch=False"
            ) from error
    if len(examples[0]) > 1:  # At 1, broadcasting makes other operators right too.
        graphs.setdefault(len(examples[0]), own)
    return graphs


def export_onnx(
    model: Model,
    x: Operand,
    path: str | os.PathLike[str],
    *,
    free_batch: bool = True,
    name: str | None = None,
) -> None:
    """Write what the model computes at inference as an ONNX file, in float32.

    The model is run on the CPU and its ops are noted, so Python's loops and branches are fixed as
    they ran. An op that cannot be exported is an error. Recurrent layers are reset.

    Args:
        model: A `Model`.
        x: An example input, or a tuple of them. Integer arrays become int64 inputs, and booleans
            stay booleans.
        path: The file. An old one is replaced only once the new one is whole.
        free_batch: Accept any length on axis 0 of the inputs. False keeps the example's.
        name: The graph's name; by default that of the model's class.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.export_onnx(rm.Dense(2), np.zeros((1, 3)), f"{folder}/dense.onnx")
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"export_onnx: the first argument is a {type(model).__name__}, not a Model; call "
            "export_onnx(model, x, path), and wrap a function as rm.Sequential([function])"
        )
    onnx, examples = require("export_onnx", "onnx"), _examples(x, free_batch)
    with at_inference(model):
        own = trace(model, examples)
        _refuse_frozen_values(model, examples, own)
        if free_batch:
            graphs = _at_several_sizes(model, examples, own)
            writer = Writer(onnx, list(graphs.values()), tuple(graphs))
        else:
            writer = Writer(onnx, [own], _BATCH_SIZES)
        proto = writer.model(name or type(model).__name__)
    with atomic.writing(path) as file:
        file.write(proto.SerializeToString())
