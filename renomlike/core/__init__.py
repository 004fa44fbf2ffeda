"""Nodes, the graph that they record, and the backward pass."""

from .dispatch import to_value
from .grads import Grads
from .modes import autocast, complain, no_grad, strict
from .node import Node, constant
from .op import Op
from .renom_ops import BinOp, UnaryOp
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
