"""Multi-head attention."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import Node, Variable
from ..ops.linalg.matmul import linear
from ..ops.nn.attention import PackedAttention, attention, merge_heads, split_heads, weighting
from .parametrized import GLOROT, Parametrized, Shape, positive


class MultiHeadAttention(Parametrized):
    """`attention` between learnt projections: (N, T, W) gives (N, T, W).

    ``x @ w + b`` holds the queries, keys and values side by side, each cut into ``heads`` runs of
    W / heads. The heads' results are joined and go through ``@ wo + bo``. w is (W, 3W), b is
    (1, 3W), wo is (W, W) and bo is (1, W).

    Call it as ``layer(x, memory=None, lengths=None, mask=None)``. With ``memory``, (N, S, W), the
    keys and values come from there. ``lengths`` and ``mask`` are those of `attention`.

    Args:
        heads: How many heads. It must divide W.
        causal: Step i sees only steps 0 to i.
        input_size: W, or the shape of a sample. Without it the weights are made on the first call.
        ignore_bias: Leave out b and bo, which otherwise start at 0.
        initializer: Makes w and wo.
        weight_decay: The decay of w and wo; see `Variable`.

    Example:
        >>> layer = rm.MultiHeadAttention(4, causal=True)
        >>> layer(np.ones((2, 5, 16)), lengths=[5, 3]).shape
        (2, 5, 16)
    """

    def __init__(
        self,
        heads: int,
        causal: bool = False,
        input_size: Any = None,
        ignore_bias: bool = False,
        initializer: Callable[[Shape], Any] = GLOROT,
        weight_decay: float | None = 0,
    ) -> None:
        self._heads = positive(self, "heads", heads)
        self._causal = causal
        self._ignore_bias = ignore_bias
        self._initializer = initializer
        self._weight_decay = weight_decay
        super().__init__(input_size)

    def _build(self, shape: Shape) -> None:
        self._check("x", shape, shape)
        super()._build(shape)

    def weight_initiallize(self, input_size: Shape) -> None:
        width = input_size[-1]
        if width % self._heads:
            raise ValueError(
                f"MultiHeadAttention: {self._heads} heads do not divide the width {width}; "
                "change one of them"
            )
        self.params = {"w": self._weight(width, 3 * width), "wo": self._weight(width, width)}
        if not self._ignore_bias:
            self.params.b = Variable(np.zeros((1, 3 * width)))
            self.params.bo = Variable(np.zeros((1, width)))

    @staticmethod
    def _check(name: str, shape: Shape, like: Shape) -> None:
        if len(shape) != 3:
            raise ValueError(
                f"MultiHeadAttention: {name} is {shape} but must be (N, steps, width); "
                f"for one sample pass {name}[None]"
            )
        if shape[::2] != like[::2]:
            raise ValueError(
                f"MultiHeadAttention: {name} is {shape} but needs {like[0]} samples of width "
                f"{like[2]}; a Dense layer can change the width"
            )

    def forward(self, x: Any, memory: Any = None, lengths: Any = None, mask: Any = None) -> Node:
        params, heads, shape = self.params, self._heads, np.shape(x)
        w, b = params["w"], params.get("b")
        width = w.shape[0]
        self._check("x", shape, (*shape[:2], width))
        if memory is None:
            scores = shape[0], heads, shape[1], shape[1]
            how = weighting(scores, width // heads, self._causal, lengths, mask, None)
            y = PackedAttention.apply(linear(x, w, b), heads=heads, how=how)
        else:
            self._check("memory", np.shape(memory), shape)
            parts = []
            for i, source in enumerate((x, memory, memory)):
                columns = slice(i * width, (i + 1) * width)
                part = linear(source, w[:, columns], None if b is None else b[:, columns])
                parts.append(split_heads(part, heads))
            y = merge_heads(attention(*parts, causal=self._causal, lengths=lengths, mask=mask))
        return linear(y, params["wo"], params.get("bo"))
