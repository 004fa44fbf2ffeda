import numpy as np

import renomlike as rm

from . import Case

ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "relu": lambda a: np.maximum(a, 0),
    "leaky_relu": lambda a: np.maximum(a, 0.01 * a),
}
sigmoid = ACTIVATIONS["sigmoid"]


def small(rng, shape):
    return 0.5 * rng.standard_normal(shape)


def rnn_step(activation):
    return lambda x, state, w, wr, b: [ACTIVATIONS[activation](x @ w + state[0] @ wr + b)]


def lstm_step(x, state, w, wr, b, wc=None):
    h, c = state
    g, f, i, o = np.split(x @ w + h @ wr + b, 4, 1)
    wf, wi, wo = (0, 0, 0) if wc is None else np.split(wc, 3, 1)
    c = sigmoid(f + wf * c) * c + sigmoid(i + wi * c) * np.tanh(g)
    return [sigmoid(o + wo * c) * np.tanh(c), c]


def gru_step(x, state, w, u, b):
    (xz, xr, xn), (hz, hr, hn) = np.split(x @ w + b, 3, 1), np.split(state[0] @ u, 3, 1)
    z = sigmoid(xz + hz)
    return [z * state[0] + (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn)]


def holding(layer, names, weights):
    """The layer, training, with these weights."""
    nodes = [w if isinstance(w, rm.Node) else rm.Node(w) for w in weights]
    layer.params = dict(zip(names, nodes, strict=True))
    layer.set_auto_update(True)
    return layer


def cell_case(name, make, step, names, gates):
    def op(x, *weights):
        cell = holding(make(4), names, weights)
        return cell(x), cell(x * 0.5)

    def ref(x, *weights):
        first = step(x, [np.zeros((len(x), 4))] * 2, *weights)
        return first[0], step(x * 0.5, first, *weights)[0]

    weights = [(3, 4 * gates), (4, 4 * gates), (1, 4 * gates), (1, 12)][: len(names)]
    errors = [(lambda: make(4)(np.ones((2, 5, 3))), ValueError, r"\(2, 5, 3\).*one step")]
    return Case(op, ref, [[(0, 3), *weights], [(2, 3), *weights]], name, small, errors)


def tree(left, right, memory, *weights):
    cell = holding(rm.TreeLstm(4), ["wl", "wr", "b"], weights)
    return cell(cell(left, (right, memory)), (left, memory))


def tree_ref(left, right, memory, wl, wr, b):
    def join(hl, cl, hr, cr):
        g, fl, fr, i, o = np.split(hl @ wl + hr @ wr + b, 5, 1)
        c = sigmoid(fl) * cl + sigmoid(fr) * cr + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    return join(*join(left, 0, right, memory), left, memory)


def unrolled(step, x, states, weights, directions, lengths):
    """One sample, layer, direction and step at a time."""
    last = [state.copy() for state in states]
    size = last[0].shape[2]
    for layer in range(len(weights) // 3 // directions):
        y = np.zeros((*x.shape[:2], directions, size))
        for n, side in np.ndindex(len(x), directions):
            k = layer * directions + side
            for t in range(lengths[n] if lengths else x.shape[1])[:: 1 - 2 * side]:
                new = step(x[[n], t], [s[k, [n]] for s in last], *weights[3 * k : 3 * k + 3])
                for state, value in zip(last, new, strict=True):
                    state[k, n] = value[0]
                y[n, t, side] = new[0][0]
        x = y.reshape(*x.shape[:2], directions * size)
    return x, *last


def sequence_case(name, kind, step, layers, directions, lengths=None, **settings):
    gates = {rm.SequenceLstm: 4, rm.SequenceGru: 3, rm.SequenceRnn: 1}[kind]
    count = 2 if gates == 4 else 1
    ends = [f"{k}{end}" for k in range(layers) for end in ("", "_reverse")[:directions]]
    names = [start + end for end in ends for start in ("w", "u" if gates == 3 else "wr", "b")]

    def op(x, *rest):
        layer = holding(kind(2, layers, directions == 2, **settings), names, rest[count:])
        y, state = layer(x, rest[:2] if count == 2 else rest[0], lengths)
        return (y, *state) if count == 2 else (y, state)

    def ref(x, *rest):
        return unrolled(step, x, rest[:count], rest[count:], directions, lengths)

    rows = [n for end in ends for n in (3 if end[0] == "0" else 2 * directions, 2, 1)]
    shapes = [
        [(n, 3, 3), *[(len(ends), n, 2)] * count, *[(k, 2 * gates) for k in rows]]
        for n in ([2] if lengths else [0, 2])
    ]
    errors = [
        (lambda: kind(2)(np.ones((2, 3))), ValueError, r"\(2, 3\).*\(N, T, I\)"),
        (lambda: kind(2)(np.ones((2, 3, 1)), np.ones((2, 2))), ValueError, r"\(1, 2, 2\)"),
        (lambda: kind(2)(np.ones((2, 3, 1)), lengths=[1, 4]), ValueError, "from 0 to 3"),
        (lambda: kind(2)(np.ones((2, 3, 1)), lengths=[1]), ValueError, "2 samples"),
    ]
    return Case(op, ref, shapes, name, small, errors)


PLAIN = ["w", "wr", "b"]
CASES = [
    *(
        cell_case(f"Rnn-{a}", lambda n, a=a: rm.Rnn(n, activation=a), rnn_step(a), PLAIN, 1)
        for a in ACTIVATIONS
    ),
    cell_case("Lstm", rm.Lstm, lstm_step, PLAIN, 4),
    cell_case("PeepholeLstm", rm.PeepholeLstm, lstm_step, [*PLAIN, "wc"], 4),
    cell_case("Gru", rm.Gru, gru_step, ["w", "u", "b"], 3),
    Case(tree, tree_ref, [[*[(2, 4)] * 3, (4, 20), (4, 20), (1, 20)]], "TreeLstm", small),
    Case(
        lambda x, *weights: holding(rm.ChainedLSTM(2), PLAIN, weights)(x),
        lambda x, *weights: unrolled(lstm_step, x, np.zeros((2, 1, 2, 2)), weights, 1, None)[1][0],
        [[(2, 3, 3), (3, 8), (2, 8), (1, 8)]],
        "ChainedLSTM",
        small,
    ),
    sequence_case("SequenceLstm", rm.SequenceLstm, lstm_step, 2, 1),
    sequence_case("SequenceGru-lengths", rm.SequenceGru, gru_step, 1, 2, [1, 3]),
    sequence_case("SequenceRnn", rm.SequenceRnn, rnn_step("relu"), 1, 1, activation="relu"),
]
