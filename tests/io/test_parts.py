"""Saving and loading part of a model, and the report of what was left out."""

import numpy as np
import pytest

import renomlike as rm

from .networks import X, snapshot, trained

BODY = "body.l0.w body.l0.b body.l1.w body.l1.b".split()


class Net(rm.Model):
    def __init__(self, classes=2):
        self.body, self.head = rm.Sequential([rm.Dense(4), rm.BatchNormalize()]), rm.Dense(classes)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.fixture
def saved(tmp_path):
    model = trained(Net())
    assert model.save(tmp_path / "f") is None
    return model, tmp_path / "f"


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"skip": "head"}, "skipped"),
        ({"only": ["body"]}, "skipped"),
        ({"strict": False}, "mismatched"),
    ],
)
def test_a_new_head_on_an_old_body(device, saved, built, options, reason):
    (source, path), model = saved, trained(Net(5)) if built else Net(5)
    head = snapshot(model.head)
    report = model.load(path, **options)
    assert snapshot(model.body) == snapshot(source.body) and snapshot(model.head) == head
    assert set(BODY) < set(report.used) and sorted(getattr(report, reason)) == ["head.b", "head.w"]
    assert f"{reason}: head." in str(report) and model(X).shape == (4, 5)


def test_a_part_is_saved_and_loaded_only_as_a_part(saved):
    (source, path), model = saved, trained(Net())
    report = source.save(path, only="*.b")
    assert report.used == ["body.l0.b", "body.l1.b", "head.b"] and "head.w" in report.skipped
    with pytest.raises(ValueError, match="strict=False loads what fits"):
        model.load(path)
    assert model.load(path, only="*.b").used == report.used
    assert "head.w" in model.load(path, strict=False).missing
    assert np.array_equal(model.head.params.b, source.head.params.b)


def test_what_the_model_lacks_is_reported(saved):
    model = Net()
    del model.head
    assert model.load(saved[1], strict=False).unexpected == ["head.w", "head.b"]


def test_a_name_that_fits_nothing_is_refused(saved):
    model, path = saved
    for action in model.save, model.load:
        with pytest.raises(ValueError, match="nothing is named 'haed'"):
            action(path, skip="haed")
        with pytest.raises(TypeError, match="needs names"):
            action(path, only=model.head)


def test_part_of_a_state_dict(saved):
    source, model = saved[0], Net(5)
    state = rm.to_pytorch(source) | {"pooler.weight": np.ones(3)}
    report = rm.load_pytorch(model, state, strict=False)
    assert (report.mismatched, report.unexpected) == (["head.w", "head.b"], ["pooler.weight"])
    assert snapshot(model.body) == snapshot(source.body)
    del state["pooler.weight"], state["body.0.bias"]
    assert rm.load_pytorch(Net(5), state, skip=["head", "body.l0"]).skipped
    assert "body.l0.b" in rm.load_pytorch(trained(Net()), state, strict=False).missing
