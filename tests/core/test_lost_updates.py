"""An update that moves other weights than the program meant, or none, is loud."""

import operator

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


def test_an_update_that_moves_nothing(device, loud):
    model, x = rm.Sequential([rm.Dense(2), rm.Dense(1)]), np.ones((3, 2))
    model.train()
    with loud(r"with model\.train\(\)"):
        rm.sum(model(x)).grad().update(rm.Sgd())
    with model.train():
        grads = rm.sum(model(x)).grad()
    with loud("iter_models"):
        grads.update(rm.Sgd(), models=[model])
    with loud("nothing moves"):
        grads.update(rm.Sgd(), models=[rm.Dense(1, input_size=(2,))])
    grads.update(rm.Sgd(), models=model.iter_models())
    with model.prevent_update():
        grads.update(rm.Sgd())


@pytest.mark.parametrize("step", [operator.isub, operator.iadd])
def test_a_step_by_hand_that_only_rebinds_the_name_in_a_loop(device, loud, step):
    weight = (layer := rm.Dense(1, input_size=2)).params.w
    for _ in range(2):
        weight.copy_from(step(weight, np.ones((2, 1))))
        with layer.train():
            step(weight, 1.0)
            step(weight, 1.0)
    step(weight, np.ones((2, 1)))
    with loud("copy_from"):
        step(weight, np.ones((2, 1)))


def test_an_iterator_of_models_that_has_run_out_does_not_stand_for_all(loud):
    layer, other = rm.Dense(1, input_size=1), rm.Variable([1.0])
    models = layer.iter_models()
    with layer.train():
        grads = rm.sum(layer(other[None])).grad()
    grads.update(models=models)
    with loud("in a list"):
        grads.update(models=models)
    assert other == 1


def test_prevent_update_without_with():
    layer = rm.Dense(1)
    layer.prevent_update()(print)  # As a decorator it needs none.
    with pytest.warns(rm.GradientWarning, match="outside a `with`") as seen:
        layer.prevent_update()
    assert [each.filename for each in seen] == [__file__]


def test_blocks_that_are_joined_by_and():
    a, b = rm.Dense(1), rm.Dense(1)
    with (True and a.train()) or b.train():  # A block may be tested before it is entered.
        assert a.auto_update
    with pytest.warns(rm.GradientWarning, match="only the last") as seen, a.train() and b.train():
        assert b.auto_update and not a.auto_update
    assert [each.filename for each in seen] == [__file__]


@pytest.mark.parametrize("part", [lambda w: w[:1], lambda w: w.T[0], lambda w: w.reshape(-1)])
def test_a_write_to_part_of_a_weight_that_reaches_only_a_copy(loud, part):
    w = rm.Dense(3, input_size=2).params.w
    with loud("index_set"):
        part(w).copy_from(np.zeros(part(w).shape))
    w.copy_from(rm.index_set(w, 0, 0))
    assert not w[0].any() and w[1].all()


def test_pytorchs_way_of_freezing(loud):
    layer = rm.Dense(3, input_size=2)
    w = layer.params.w
    assert not hasattr(w, "requires_grad")
    w.requires_grad = True
    with loud("freeze"):
        w.requires_grad = False
    layer.freeze()
    w.requires_grad = False
    assert w.requires_grad is False and w.copy().requires_grad is False


@pytest.mark.parametrize("with_backward", [False, True])
def test_prevent_update_that_ends_before_the_update(loud, with_backward):
    generator, critic = rm.Dense(3), rm.Dense(1)
    with generator.train(), critic.prevent_update():
        loss = rm.sum(critic(generator(np.ones((2, 2)))))
        grads = with_backward and loss.grad()
    rm.Variable(1.0).grad().update()
    with loud("inside the block"):
        (grads or loss.grad()).update(rm.Sgd())


def test_prevent_update_that_has_done_its_work_is_quiet():
    generator, critic, x = rm.Dense(3), rm.Dense(1), np.ones((2, 2))
    with generator.train(), critic.prevent_update():
        fake = generator(x)
        rm.sum(critic(fake)).grad(detach_graph=False).update(rm.Sgd())
    before = critic.params.b.item()
    rm.sum(critic(fake)).grad().update()
    with critic.train():
        y = critic(np.ones((2, 3)))
        with critic.prevent_update():
            target = rm.constant(critic(np.zeros((2, 3))))
    rm.sum(y - target).grad().update()
    assert_close(critic.params.b.item(), before - 4)
