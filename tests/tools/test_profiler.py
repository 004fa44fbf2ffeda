"""The profiler's counts and bookkeeping. Nothing here depends on how fast the machine is."""

import itertools
import time

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.runtime import timing


def entries(profile):
    return {(entry.op, entry.direction): entry for entry in profile.entries}


def test_counts_calls_arithmetic_and_bytes(device):
    x, w = np.ones((2, 3), np.float32), rm.Variable(np.ones((3, 5)))
    with rm.profile() as p:
        for _ in range(2):
            rm.sum(rm.relu(rm.dot(x, w))).grad()
    found = entries(p)
    forward, backward = found["Linear", "forward"], found["Linear", "backward"]
    assert (forward.calls, forward.flops, forward.bytes) == (2, 2 * 60, 2 * 4 * (6 + 15 + 10))
    assert (backward.calls, backward.flops) == (2, 2 * 60)  # x takes no gradient.
    assert found["relu", "backward"].bytes == 2 * 4 * 30
    assert not any(entry.pending for entry in p.entries)
    assert [e.seconds for e in p.entries] == sorted((e.seconds for e in p.entries), reverse=True)
    assert f"on the {device.upper()}" in str(p)
    assert "GFLOP/s" in p._repr_html_()


@pytest.mark.parametrize(
    "layer, op, flops",
    [
        (lambda: rm.GroupConv2d(6, 3, groups=2), "Convolve", 2 * (2 * 6 * 3 * 3) * (2 * 9)),
        (lambda: rm.Deconv2d(6, 3), "Deconvolve", 2 * (2 * 4 * 5 * 5) * (6 * 9)),
    ],
)
def test_convolutions_count_two_per_multiply_add(layer, op, flops):
    with layer().train() as model, rm.profile() as p:
        rm.sum(model(rm.Variable(np.ones((2, 4, 5, 5))))).grad()
    assert [entries(p)[op, way].flops for way in ("forward", "backward")] == [flops, 2 * flops]


def test_an_op_inside_another_is_timed_once(monkeypatch):
    ticks = itertools.count()
    x = rm.Variable([1.0])
    y = rm.sum(x * x)
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(ticks)))
    with rm.profile() as p:
        y.grad(create_graph=True)
    inner = entries(p)["Multiply", "forward"]
    assert inner.seconds == inner.calls
    assert all(entry.seconds > 0 for entry in p.entries)
    assert sum(entry.seconds for entry in p.entries) < p.seconds


def test_an_error_keeps_what_was_measured_and_restores_fusion():
    with pytest.raises(ValueError, match="broadcast"), rm.profile() as p:
        assert "when the with block ends" in str(p)
        rm.relu(np.ones(2)) + np.ones(3)
    assert ("relu", "forward") in entries(p)
    assert rm.config.fusion


def test_ops_in_renoms_style_are_listed():
    class Double(rm.UnaryOp):
        @classmethod
        def _oper_cpu(cls, arg):
            return 2 * rm.to_value(arg)

        def _backward_cpu(self, context, dy, **kwargs):
            self.attrs._arg._update_diff(context, 2 * dy)

    with rm.profile() as p:
        Double(rm.Variable([1.0])).grad()
    assert {key: entry.bytes for key, entry in entries(p).items()} == {
        ("Double", "forward"): 8,
        ("Double", "backward"): 8,
    }


@pytest.mark.gpu
def test_pending_work_is_marked_and_gets_no_rate(gpu):
    with rm.profile(fusion=True) as p:
        rm.sum(rm.relu(np.ones((4, 4))))
    (row,) = [line.split() for line in str(p).splitlines() if line.startswith("relu")]
    assert row[0] == "relu*"
    assert len(row) == 7
    assert entries(p)["Sum", "forward"].pending == 0


@pytest.mark.gpu
def test_each_op_is_an_nvtx_range(gpu, monkeypatch):
    nvtx, log = timing._nvtx(), []
    monkeypatch.setattr(nvtx, "RangePush", log.append)
    monkeypatch.setattr(nvtx, "RangePop", lambda: log.append("end"))
    with rm.profile():
        rm.relu(rm.Variable([1.0])).grad()
    assert log == ["relu forward", "end", "relu backward", "end"]


@pytest.mark.gpu
def test_a_captured_step_shows_its_ops(gpu):
    step = rm.capture(lambda x: rm.sum(x))
    for _ in range(4):
        step(np.ones(3))
    with rm.profile(fusion=True) as p:
        step(np.ones(3))
    assert entries(p)["Sum", "forward"].calls == 1


def test_a_recurrent_layer_counts_every_step():
    with rm.profile() as p:
        rm.SequenceLstm(4)(np.ones((2, 5, 3)))
    assert entries(p)["Recurrence", "forward"].flops == 2 * (2 * 5) * (3 + 4) * (4 * 4)
