"""Dropout, Gaussian sampling and the GPU's generator."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import random, runtime

from ...helpers import assert_close


def draw(count=101):
    return rm.dropout(np.ones(count)).as_ndarray()


def test_dropout_on_the_cpu_follows_numpys_generator():
    rm.set_renom_seed(3)
    y = rm.dropout(np.ones((4, 5)), 0.2)
    assert_close(y, (np.random.RandomState(3).rand(4, 5) < 0.8) / 0.8)


def test_dropout_keeps_the_mean_and_backward_uses_the_same_mask(device):
    rm.set_renom_seed()
    x = rm.Variable(np.ones((100, 201)))
    y = rm.Dropout(0.3)(x)
    values = y.as_ndarray()
    assert_close(np.unique(values), [0, 1 / 0.7])
    assert abs((values == 0).mean() - 0.3) < 0.015
    assert_close(rm.sum(y).grad().get(x), values)


def test_spatial_dropout_drops_whole_channels(device):
    rm.set_renom_seed()
    y = rm.SpatialDropout()(np.ones((4, 8, 3, 2))).as_ndarray()
    assert_close(y.min((2, 3)), y.max((2, 3)), 0)
    assert set(y.ravel()) == {0, 2}
    assert len({tuple(sample) for sample in y[:, :, 0, 0]}) > 1


def test_dropout_at_the_ends_and_at_inference(device):
    x = rm.Variable(np.ones((2, 4, 1)))
    assert_close(rm.dropout(x, 0), x, 0)
    assert_close(rm.dropout(x, 1), np.zeros(x.shape), 0)
    assert rm.dropout(np.ones((0, 3))).shape == (0, 3)
    for layer in (rm.Dropout(), rm.SpatialDropout()):
        layer.set_models(inference=True)
        assert layer(x) is x


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: rm.Dropout(1.5), "Dropout.*1.5"),
        (lambda: rm.dropout(np.ones(2), float("nan")), "dropout.*nan"),
        (lambda: rm.spatial_dropout(np.ones((2, 3))), r"\(2, 3\)"),
        (lambda: rm.set_renom_seed(-1), "set_renom_seed.*-1"),
        (lambda: random.curand_set_seed(0.5), "curand_set_seed.*0.5"),
        (lambda: random.set_host_state(np.zeros(3)), "two uint64"),
    ],
)
def test_bad_arguments(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()


def test_a_seed_fixes_the_sequence(device):
    sequences = []
    for seed in (1, 1, 2):
        rm.set_renom_seed(seed)
        sequences.append([draw(), draw()])
    assert np.array_equal(sequences[0], sequences[1])
    assert not np.array_equal(sequences[0], sequences[2])
    assert not np.array_equal(*sequences[0])


def test_gaussian_samples_have_the_given_moments(device):
    rm.set_renom_seed()
    mean, log_variance = rm.Variable(np.full(20_001, 3)), rm.Variable(np.log(4))
    y = rm.sample_gaussian(mean, log_variance)
    noise = (y.as_ndarray() - 3) / 2
    assert_close([noise.mean(), noise.std(), np.mean(noise[1:] * noise[:-1])], [0, 1, 0], 0.03)
    assert_close(np.mean(abs(noise) < 1), 0.6827, 0.015)
    grads = rm.mean(y).grad()
    assert_close(grads.get(log_variance), noise.mean())
    assert_close(rm.sum(grads.get(mean)), 1, 1e-4)


def test_the_host_state_needs_no_gpu():
    random.curand_generator(7)
    assert random.host_state().tolist() == [7, 0]


@pytest.mark.gpu
def test_the_generator_is_philox(gpu):
    """Each word of Philox 4x32-10's known answer for a key and counter of 0 is bracketed."""
    for lane, word in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        for above in (0, 1):
            random.curand_set_seed(0)
            mask = runtime.download(random.bernoulli((4,), (word + above) / 2**32, (0,)).array)
            assert mask[lane] == above


@pytest.mark.gpu
def test_either_form_of_the_state_repeats_the_draws(gpu):
    draw()
    on_device, on_host = random.get_state(), random.host_state()
    expected = draw()
    random.set_state(on_device)
    assert_close(draw(), expected, 0)
    random.set_host_state(on_host)
    assert_close(draw(), expected, 0)


@pytest.mark.gpu
def test_an_unseeded_generator_follows_numpys_seed_without_advancing_it(gpu):
    draws = []
    for seed in (1, 1, 2):
        random.set_host_state(np.empty(0, np.uint64))
        np.random.seed(seed)
        draws.append(draw())
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert np.array_equal(draws[0], draws[1])
    assert not np.array_equal(draws[0], draws[2])


@pytest.mark.gpu
def test_captured_dropout_gives_the_uncaptured_sequence(gpu):
    sequences = []
    for step in (rm.dropout, rm.capture(rm.dropout)):
        rm.set_renom_seed(5)
        sequences.append([step(np.ones(3000, np.float32)).as_ndarray() for _ in range(5)])
    assert np.array_equal(*sequences)
    assert len({tuple(y) for y in sequences[1]}) == 5


@pytest.mark.gpu
def test_a_captured_layer_follows_a_changed_ratio(gpu):
    layer = rm.Dropout(0.5)
    step = rm.capture(lambda x: layer(x))
    for ratio, scale in [(0.5, 2), (0.75, 4)]:
        layer._dropout_ratio = ratio
        for _ in range(3):
            assert step(np.ones(3000, np.float32)).as_ndarray().max() == scale
