"""Nodes, the graph that they record, and the backward pass."""

from .dispatch import to_value
from .grads import Grads
from .modes import autocast, no_grad
from .node import Node, constant
from .op import Op
from .renom_ops import BinOp, UnaryOp
from .strictness import complain, strict
from .variable import Variable

__all__ = [
    "BinOp",
    "Grads",
    "Node",
    "Op",
    "UnaryOp",
    "Variable",
    "autocast",
    "complain",
    "constant",
    "no_grad",
    "strict",
    "to_value",
]
