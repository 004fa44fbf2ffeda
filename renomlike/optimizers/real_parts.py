"""Complex Variables, which optimizers see as real ones with a last axis of two parts."""

import operator
import weakref
from collections.abc import Callable, Sequence

from ..base.dtypes import real_of
from ..base.types import Array
from ..core import Node, Variable
from ..cuda import arrays, runtime
from ..cuda.lowering import fusion
from .state import NodeMap

_stand_ins = NodeMap()
_originals = NodeMap()
_KIND = operator.attrgetter("_memory.dtype.kind")


def any_complex(nodes: Sequence[Node]) -> bool:
    return "c" in map(_KIND, nodes)


def split(values: Array) -> Array:
    """Values on the active device; if complex, as real ones."""
    if values.dtype.kind != "c":
        return values
    values = fusion.force(arrays.to_device(values, runtime.active))
    return values.ravel().view(real_of(values.dtype)).reshape(*values.shape, 2)


def join(parts: Array, like: Node) -> Array:
    """The inverse of `split`."""
    if like.dtype.kind != "c":
        return parts
    return fusion.force(parts).ravel().view(like.dtype).reshape(like.shape)


def stand_in(node: Node) -> Node:
    """The real Variable under which optimizers keep a complex one's state; else the node itself."""
    if node.dtype.kind != "c":
        return node
    if _stand_ins.get(node) is None:
        zeros = arrays.zeros((*node.shape, 2), real_of(node.dtype), False)
        _stand_ins[node] = parts = Variable._adopt(zeros)
        _originals[parts] = weakref.ref(node)
    return _stand_ins.get(node)


def original(node: Node) -> Node:
    reference = _originals.get(node)
    return node if reference is None else reference()


def update(
    nodes: Sequence[Node],
    gradients: Sequence[Array],
    update_real: Callable[[Sequence[Node], Sequence[Array]], None],
) -> None:
    """Have the stand-ins updated, given gradients that point uphill."""
    pairs = [(node, stand_in(node)) for node in nodes if node.dtype.kind == "c"]
    for node, parts in pairs:
        parts._overwrite(split(node._value(runtime.active)))
    update_real(list(map(stand_in, nodes)), list(map(split, gradients)))
    for node, parts in pairs:
        node._overwrite(join(parts._value(runtime.active), node))
