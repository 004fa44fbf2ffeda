"""Finding the layers of a model among large and changing containers."""

import gc
import weakref

from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm
from renomlike.layers.model import tree

from .nets import Net, moved, step


def test_a_vocabulary_is_searched_once(monkeypatch):
    model, seen, is_notable = Net(), [], tree._is_notable
    model.words, model.log = {str(k): (k,) for k in range(5000)}, [0.0] * 1000
    step(model)
    monkeypatch.setattr(tree, "_is_notable", lambda kind: seen.append(kind) or is_notable(kind))
    model.words["new"] = (1,)
    model.log.append(1.0)
    step(model), model.truncate(), model.parameters(), model.set_models(inference=True)
    assert len(seen) < 500


def test_logs_and_states_cause_no_new_search(net):
    net.log, net.state, net.twice = [], None, [net.scales]
    found = tree.survey(net)
    net.log.append({"loss": 1.0})
    net.state = (rm.Node(1), rm.Node(2))
    assert tree.survey(net) is found
    net.log[0]["gain"] = rm.Variable(1.0)
    assert "log.0.gain" in net.parameters()


@given(st.lists(st.tuples(*[st.integers(0, 99)] * 3), max_size=12))
def test_what_is_kept_equals_a_new_search(edits):
    model = rm.Model()
    model.a, model.b = [rm.Dense(1), {}], None
    containers = [vars(model), model.a, model.a[1]]
    for where, key, what in edits:
        tree.survey(model)
        target, other = containers[where % len(containers)], containers[1:][what % 2 - 1]
        value = [None, rm.Variable(1.0), rm.Dense(1), [], {}, other, (other,), other.copy()][
            what % 8
        ]
        containers += [value] if isinstance(value, list | dict) else []
        if isinstance(target, dict):
            target["abc"[key % 3]] = value
        else:
            target[key % 3 : key % 3 + 1] = [value]
        kept, new = (tree.survey(model, afresh).members for afresh in (False, True))
        assert {id(member) for _, member in kept} == {id(member) for _, member in new}


def test_a_layer_among_the_data_is_still_found(tmp_path):
    model = rm.Sequential([lambda x: model.words[500](x)])
    model.words = [None] * 1000
    model.parameters()
    model.words[500], model.words[600] = rm.Dense(2), None
    assert step(model).get(model.words[500].params.w).any()
    model.more = list(range(1000))
    model.parameters()
    model.more[3] = rm.Variable(1.0)
    assert "more.3" in model.save(tmp_path / "f", only="*").used


def test_containers_may_hold_each_other(net):
    net.graph = [{"neighbours": []} for _ in range(30)]
    for place in net.graph:
        place["neighbours"] += net.graph
    assert len(moved(net)) == 6
    net.graph[5]["weight"] = rm.Variable(1.0)
    assert len(net.parameters()) == 7


def test_a_model_that_is_dropped_frees_its_weights_at_once(device, tmp_path):
    model = Net()
    gc.disable()
    try:
        step(model), model.truncate(), model.freeze("head"), model.save(tmp_path / "f")
        held = [weakref.ref(node) for node in model.parameters().values()]
        del model
        assert not any(reference() is not None for reference in held)
    finally:
        gc.enable()


def test_names_follow_the_attributes(net):
    assert "scales.0.a" in net.parameters()
    net.scales[0]["b"] = net.scales[0].pop("a")
    assert "scales.0.b" in net.parameters()
