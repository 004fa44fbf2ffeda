"""Nodes, the graph that they record, and the backward pass."""

from .grads import Grads
from .hooks import BinOp, UnaryOp
from .modes import autocast, no_grad
from .node import Node, constant
from .op import Op
from .pointwise import Pointwise
from .table import to_value
from .variable import Variable

__all__ = [
    "BinOp",
    "Grads",
    "Node",
    "Op",
    "Pointwise",
    "UnaryOp",
    "Variable",
    "autocast",
    "constant",
    "no_grad",
    "to_value",
]
