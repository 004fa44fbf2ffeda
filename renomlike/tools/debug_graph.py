"""ReNom's calls for finding leaked Nodes and for drawing models."""

import gc
import weakref
from collections import Counter
from typing import Any

import numpy as np

from ..base import trees
from ..core import Node, Variable, modes
from ..layers.model import Model
from ..layers.model.summary import stand_in
from .picture import MOST_NODES, LayerMarks, draw, lasting

_older: Any = None  # The Nodes from before `DEBUG_GRAPH_INIT`, by id; None while it is off.


def _live_nodes() -> list[Node]:
    gc.collect()
    nodes = [each for each in gc.get_objects() if issubclass(type(each), Node)]
    # A large result and its vertex are one Node to the user.
    return [node for node in nodes if node._vertex is None]


def _new_nodes() -> list[Node]:
    return [node for node in _live_nodes() if id(node) not in _older]


def DEBUG_GRAPH_INIT(active: bool) -> None:
    """Start afresh, or stop, tracking the Nodes that are made. It slows nothing down.

    Example:
        >>> rm.DEBUG_GRAPH_INIT(True)
        >>> kept = rm.relu(rm.Variable([1.0]))
        >>> rm.DEBUG_NODE_STAT()
        2 live Nodes, 1 with history
        Variable: 1
        relu: 1
        >>> rm.DEBUG_GRAPH_INIT(False)
    """
    global _older
    _older = weakref.WeakValueDictionary({id(n): n for n in _live_nodes()}) if active else None


def DEBUG_NODE_STAT() -> None:
    """Print how many Nodes of each type made since `DEBUG_GRAPH_INIT` are still alive.

    Counts that grow from step to step show a leak. It prints nothing while tracking is off.

    Example:
        >>> rm.DEBUG_NODE_STAT()
    """
    if _older is None:
        return
    nodes = _new_nodes()
    print(f"{len(nodes)} live Nodes, {sum(bool(n._record.edges) for n in nodes)} with history")
    for kind, count in Counter(sorted(type(node).__name__ for node in nodes)).most_common():
        print(f"{kind}: {count}")


def DEBUG_NODE_GRAPH() -> Any:
    """A picture, as from `draw_graph`, of the live Nodes made since `DEBUG_GRAPH_INIT`.

    It is None while tracking is off.

    Example:
        >>> rm.DEBUG_GRAPH_INIT(True)
        >>> kept = rm.relu(rm.Variable([1.0]))
        >>> "relu" in rm.DEBUG_NODE_GRAPH().source
        True
        >>> rm.DEBUG_GRAPH_INIT(False)
    """
    if _older is None:
        return None
    nodes = sorted(_new_nodes(), key=lambda node: -node._record.time)
    return draw(nodes, {}, lasting.marks, MOST_NODES)


def SET_MODEL_GRAPH(use: bool) -> None:
    """Note which layer calls each op in this thread, so that pictures group ops by layer.

    While it is on, a captured step runs uncaptured. `BUILD_MODEL_GRAPH` does not need it.

    Example:
        >>> rm.SET_MODEL_GRAPH(True)
        >>> with rm.Sequential([rm.Dense(2)]).train() as model:
        ...     y = model(np.ones((1, 3)))
        >>> "l0: Dense" in rm.draw_graph(y).source
        True
        >>> rm.SET_MODEL_GRAPH(False)
    """
    others = tuple(each for each in modes.current.interceptors if each is not lasting.marks)
    lasting.marks = LayerMarks() if use else None
    modes.current.interceptors = (*others, lasting.marks) if use else others


def BUILD_MODEL_GRAPH(model: Model, value: object) -> Any:
    """A picture, as from `draw_graph`, of ``model(value)`` with its ops grouped by layer.

    It runs a copy, so the model does not change.

    Example:
        >>> picture = rm.BUILD_MODEL_GRAPH(rm.Sequential([rm.Dense(2)]), np.ones((1, 3)))
        >>> "l0.w" in picture.source
        True
    """
    # With a recorded input, the ops before the first weight are drawn too. Ids stay as they are.
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    marks, x = LayerMarks(), Variable(value) if is_float else value
    with (
        stand_in(model) as model,
        model.train(),
        modes.using(recording=True, interceptors=(marks,)),
    ):
        outputs = trees.leaves([model(x)], Node)
    return draw(
        outputs, ({"input": x} if is_float else {}) | model.parameters(), marks, 10 * MOST_NODES
    )
