"""A training step of each layer is replayed, and gives the plain results."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

ROWS, SEQUENCES, IMAGES = (4, 6), (4, 3, 6), (4, 2, 4, 4)


def stepwise(cell, x):
    cell.truncate()
    return [cell(x[:, t]) for t in range(x.shape[1])][-1]


def called(layer, x):
    return layer(x)


def first(layer, x):
    return layer(x)[0]


def by_id(layer, x):
    return layer(rm.argmax(x, axis=1).reshape(-1, 1))


CASES = [
    *[(kind, (3,), SEQUENCES, stepwise) for kind in (rm.Rnn, rm.Lstm, rm.PeepholeLstm, rm.Gru)],
    *[(kind, (3,), SEQUENCES, first) for kind in (rm.SequenceRnn, rm.SequenceLstm, rm.SequenceGru)],
    (rm.ChainedLSTM, (3,), SEQUENCES, called),
    (rm.TreeLstm, (6,), ROWS, lambda cell, x: cell(cell(x, x), x)[0]),
    (rm.MultiHeadAttention, (2,), SEQUENCES, called),
    *[(kind, (3, 6), ROWS, by_id) for kind in (rm.Embedding, rm.Lookup)],
    *[(kind, (3,), ROWS, called) for kind in (rm.Dense, rm.WeightNormalize)],
    *[(kind, (), ROWS, called) for kind in (rm.LayerNorm, rm.LayerNormalize, rm.RMSNorm, rm.PRelu)],
    *[(kind, (), IMAGES, called) for kind in (rm.BatchNormalize, rm.L2Norm)],
    *[(kind, (), IMAGES, called) for kind in (rm.Dropout, rm.SpatialDropout)],
    *[(kind, (2,), IMAGES, called) for kind in (rm.Conv2d, rm.ConvNd, rm.GroupConv2d)],
    *[(kind, (2,), IMAGES, called) for kind in (rm.Deconv2d, rm.DeconvNd)],
    (rm.GroupNormalize, (), (2, 32, 2, 2), called),
    (rm.Conv1d, (2,), SEQUENCES, called),
    (rm.Conv3d, (2,), (2, 2, 3, 3, 3), called),
]


def test_every_layer_has_a_case():
    classes = [each for each in vars(rm).values() if isinstance(each, type)]
    layers = {kind for kind in classes if issubclass(kind, rm.Parametrized)}
    assert layers - {kind for kind, *_ in CASES} == {rm.Parametrized}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_a_training_step_is_replayed(case, gpu):
    kind, arguments, shape, run = case

    def train(wrap):
        rm.set_renom_seed(0)
        model, opt = rm.Sequential([kind(*arguments), rm.Flatten(), rm.Dense(1)]), rm.Sgd(0.01)

        @wrap
        def step(x):
            with model.train():
                loss = np.mean(np.tanh(model[2](model[1](run(model[0], x)))))
            loss.grad().update(opt)
            return loss

        return step, [float(step(x)) for x in np.random.default_rng(0).normal(size=(8, *shape))]

    step, losses = train(rm.capture)
    assert step._captured.entries[-1][1].calls >= 6
    assert_close(losses, train(lambda step: step)[1], 1e-4)
