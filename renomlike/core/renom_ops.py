"""Bases for ops in ReNom's style, whose ``_oper_*`` hooks return a bare array."""

from typing import Self

from numpy.typing import ArrayLike

from .node import Node


class UnaryOp(Node):
    """An op of one input, which is kept as ``attrs._arg``. Other arguments reach ``_oper_*``.

    Example:
        >>> class Double(rm.UnaryOp):
        ...     @classmethod
        ...     def _oper_cpu(cls, arg):
        ...         return 2 * rm.to_value(arg)
        ...     def _backward_cpu(self, context, dy, **kwargs):
        ...         self.attrs._arg._update_diff(context, 2 * dy, **kwargs)
        >>> x = rm.Variable(1.0)
        >>> float(Double(x).grad().get(x))
        2.0
    """

    def __new__(cls, arg: ArrayLike, *args: object, **kwargs: object) -> Self:
        node = cls._create_node(cls.calc_value(arg, *args, **kwargs))
        vars(node.attrs).update(_arg=arg)
        return node


class BinOp(Node):
    """An op of two inputs, kept as ``attrs._lhs`` and ``attrs._rhs``; otherwise like `UnaryOp`.

    Example:
        >>> class Mean2(rm.BinOp):
        ...     @classmethod
        ...     def _oper_cpu(cls, lhs, rhs):
        ...         return (lhs + rhs) / 2
        >>> float(Mean2(1.0, 2.0))
        1.5
    """

    def __new__(cls, lhs: ArrayLike, rhs: ArrayLike, *args: object, **kwargs: object) -> Self:
        node = cls._create_node(cls.calc_value(lhs, rhs, *args, **kwargs))
        vars(node.attrs).update(_lhs=lhs, _rhs=rhs)
        return node
