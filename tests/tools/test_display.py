"""Summaries, notebook display and pictures of graphs."""

import html
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import renomlike as rm

MARKUP = '<b x="1">&amp;\\N é</b>\\'


def network():
    return rm.Sequential(
        [rm.Conv2d(4), rm.BatchNormalize(mode="feature"), rm.MaxPool2d(2, stride=2), rm.flatten]
        + [rm.Dropout(), rm.Dense(3)]
    )


def test_summary_lists_layers_shapes_and_counts(device):
    summary = network().summary(np.ones((2, 1, 6, 6)))
    assert [(row.name, row.kind, row.outputs, row.size) for row in summary.rows] == [
        ("root", "Sequential", [(2, 3)], 99),
        ("l0", "Conv2d", [(2, 4, 4, 4)], 40),
        ("l1", "BatchNormalize", [(2, 4, 4, 4)], 8),
        ("l2", "MaxPool2d", [(2, 4, 2, 2)], 0),
        ("l3", "flatten", [(2, 16)], 0),
        ("l4", "Dropout", [(2, 16)], 0),
        ("l5", "Dense", [(2, 3)], 51),
    ]
    assert "w (16, 3), b (1, 3)" in str(summary)
    assert str(summary).endswith("99 parameters, 99 trainable.")


def test_summary_changes_neither_the_model_nor_the_random_state():
    model, before = network(), np.random.get_state()[1].copy()
    model.summary(np.ones((2, 1, 6, 6)))
    np.testing.assert_array_equal(np.random.get_state()[1], before)
    assert model.parameters() == {}
    assert "no weights yet" in str(model.summary())


def test_shared_parameters_count_once_and_frozen_ones_are_not_trainable():
    shared, frozen = rm.Dense(2, input_size=2), rm.Dense(1, input_size=2)
    frozen.set_prevent_update(True)
    model = rm.Sequential([shared, rm.relu, shared, frozen])
    assert (model.summary().parameters, model.summary().trainable) == (9, 6)
    assert repr(model).splitlines()[:3] == [
        "Sequential",
        "  l0: Dense [w (2, 2), b (1, 2)]",
        "  l1: relu",
    ]


def test_names_are_escaped_in_html(device):
    model = type(MARKUP, (rm.Model,), {})()
    model.blocks = {MARKUP: rm.Dense(1, input_size=1)}
    model.params = {MARKUP: rm.Variable(1.0)}
    op = type(MARKUP, (rm.relu,), {})
    with rm.profile() as p:
        node = op(np.array([1.5]))
    for shown in (model, node, p):
        assert html.escape(MARKUP) in shown._repr_html_()
        assert "<b x" not in shown._repr_html_()
    assert "[1.5]" in node._repr_html_()


def test_a_large_node_displays_briefly():
    assert len(rm.Node(np.ones((30, 30)))._repr_html_()) < 1000


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_are_plain_text_in_a_picture():
    x = rm.Variable([1.0])
    svg = rm.draw_graph(x * x, {MARKUP: x})._repr_mimebundle_()["image/svg+xml"]
    texts = [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert sorted(texts) == ["(1,)", "(1,)", f"{MARKUP}: Variable", "Multiply"]


def test_without_dot_a_notebook_gets_a_table(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    x = rm.Variable([1.0])
    shown = rm.draw_graph(rm.relu(x), {MARKUP: x})._repr_mimebundle_()["text/html"]
    assert "relu" in shown
    assert html.escape(MARKUP) in shown


def test_a_long_graph_is_cut_short_and_still_differentiates():
    y = x = rm.Variable([1.0])
    for _ in range(2000):
        y = y + 1
    assert "1,996 more nodes" in rm.draw_graph(y, limit=5).source
    assert y.grad().get(x).item() == 1
    with pytest.raises(TypeError, match="needs Nodes"):
        rm.draw_graph(np.ones(2))


def test_a_models_picture_groups_ops_by_layer():
    model = network()
    source = rm.BUILD_MODEL_GRAPH(model, np.ones((2, 1, 6, 6))).source
    assert all(part in source for part in ("l0: Conv2d", "l5: Dense", "l5.w", "input"))
    assert model.parameters() == {}


def test_node_statistics_show_a_leak(capsys, device):
    x = rm.Variable([1.0])
    rm.DEBUG_GRAPH_INIT(True)
    try:
        kept = [rm.relu(x + 1) for _ in range(3)]
        rm.DEBUG_NODE_STAT()
        assert capsys.readouterr().out == "6 live Nodes, 6 with history\nAdd: 3\nrelu: 3\n"
        kept.clear()
        rm.DEBUG_NODE_STAT()
        assert capsys.readouterr().out == "0 live Nodes, 0 with history\n"
    finally:
        rm.DEBUG_GRAPH_INIT(False)


def test_a_summary_takes_one_sample_whatever_ran_before():
    model = rm.Sequential([rm.Lstm(3), rm.BatchNormalize()])
    model(np.ones((4, 2)))
    assert model.summary(np.ones((1, 2))).rows[0].outputs == [(1, 3)]
