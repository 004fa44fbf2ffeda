"""A cell's compiled loop gives what its formulas give on NumPy arrays."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cpu import gates
from renomlike.ops.nn.cells import Gates, GruCell, LstmCell, RnnCell, TreeCell

from ..helpers import assert_close

pytest.importorskip("numba")


@pytest.mark.parametrize(
    "cell, carried, peepholes, dtype",
    [
        (LstmCell(), 1, False, np.float32),
        (LstmCell(), 1, True, np.float64),
        (GruCell(), 1, False, np.float32),
        (TreeCell(), 2, False, np.float32),
        (RnnCell("leaky_relu", 0.2), 0, False, np.float64),
    ],
)
@pytest.mark.parametrize("rows, units", [(1, 259), (301, 37)])
def test_a_compiled_cell(cell, carried, peepholes, dtype, rows, units):
    shapes = [(rows, cell.gates * units)] * 2 + [(rows, units)] * carried
    shapes += [(1, 3 * units)] * peepholes
    inputs = [np.asfortranarray(5 * np.random.randn(*shape), dtype) for shape in shapes]
    inputs[0][0, :3] = np.inf, -np.inf, 0
    dys = [None, np.random.randn(rows, units).astype(dtype)][-cell.states :]

    def both_passes():
        states = Gates.forward(np, *inputs, cell=cell)
        return *states, *Gates.gradients(np, dys, None, *inputs, cell=cell)

    assert gates.compiles(inputs)
    found = both_passes()
    rm.config.set(use_numba=False)
    for a, b in zip(found, both_passes(), strict=True):
        assert a.dtype == b.dtype == dtype
        assert_close(a, b, 10 * np.finfo(dtype).resolution)


@pytest.mark.parametrize("kind", [rm.SequenceLstm, rm.SequenceGru])
@pytest.mark.parametrize("units", [9, 171])
@pytest.mark.parametrize("lengths", [None, [60, 0, 17]])
def test_a_long_sequence_of_small_steps(kind, units, lengths):
    layer, x = kind(units, bidirectional=True), rm.Variable(np.random.randn(3, 60, 2))

    def both_passes():
        with layer.train():
            y, state = layer(x, lengths=lengths)
            grads = (np.sum(y**2) + np.sum(state[-1])).grad()
        return y, *map(grads.get, [x, *layer.parameters().values()])

    found = both_passes()
    rm.config.set(use_numba=False)
    for a, b in zip(found, both_passes(), strict=True):
        assert_close(a, b, 1e-4)
