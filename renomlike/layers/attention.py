"""Multi-head attention."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.layout import Shape
from ..base.types import Array, Sizes
from ..base.weighting import Causal
from ..core import Node, Variable
from ..cuda import arrays
from ..ops.linalg.matmul import linear
from ..ops.math.arithmetic import as_node
from ..ops.nn.attention import (
    KVCache,
    attention,
    checked_causal,
    packed_attention,
    weighting,
)
from ..ops.nn.attention_ops import merge_heads, split_heads
from ..ops.nn.random import checked_ratio
from ..ops.nn.rotary import geometric_frequencies, rotary
from ..ops.operands import shape_of
from .parametrized import GLOROT, Parametrized, positive


def _without_hidden_nan(source: Any, queries: Shape, lengths: Any, mask: Any) -> Any:
    """0 for NaN and infinity in the steps that no query sees, where they would spoil w's gradient.

    Values that only the GPU has are not looked at, as that would wait for it.
    """
    values = source._host if isinstance(source, Node) else source
    if not isinstance(values, np.ndarray) or values.ndim != 3 or np.isfinite(values).all():
        return source
    scores = (*queries, values.shape[1])
    how = weighting(scores, 1, lengths=lengths, mask=mask)
    seen: Any = how.moved(lambda array: arrays.to_device(array, False)).seen(np, scores)
    visible: Any = np.broadcast_to(seen, scores).any((1, 2))
    return np.where(visible[..., None] | np.isfinite(values), source, 0)


class MultiHeadAttention(Parametrized):
    """`attention` between learnt projections: (N, T, W) gives (N, T, W).

    ``x @ w + b`` holds the queries, keys and values side by side, each cut into ``heads`` runs of
    W / heads. The heads' results are joined and go through ``@ wo + bo``. w is (W, 3W), b is
    (1, 3W), wo is (W, W) and bo is (1, W); with ``kv_heads``, w and b are narrower.

    Call it as ``layer(x, memory=None, lengths=None, mask=None, bias=None, cache=None)``. With
    ``memory``, (N, S, W), the keys and values come from there. The others are those of `attention`.

    Args:
        heads: How many heads. It must divide W.
        causal: Step i sees only steps 0 to i.
        input_size: W, or the shape of a sample. Without it the weights are made on the first call.
        ignore_bias: Leave out b and bo, which otherwise start at 0.
        initializer: Makes w and wo.
        weight_decay: The decay of w and wo; see `Variable`.
        kv_heads: How many heads the keys and values have. It must divide ``heads``.
        dropout: The share of the attention weights to drop, unless ``inference`` is set.
        rotary: The ``base`` of `rotary` positions for the queries and keys, such as 10000. They
            count on from a cache's length.
        window: A causal step sees only this many steps, its own included.

    Example:
        >>> layer = rm.MultiHeadAttention(4, causal=True)
        >>> layer(np.ones((2, 5, 16)), lengths=[5, 3]).shape
        (2, 5, 16)
    """

    # For layers that were pickled without these.
    _kv_heads: int | None = None
    _dropout = 0.0
    _rotary: float | None = None
    _window: int | None = None

    _transforms_weights = True

    def __init__(
        self,
        heads: int,
        causal: Causal = False,
        input_size: Sizes | None = None,
        ignore_bias: bool = False,
        initializer: Callable[[Shape], ArrayLike] = GLOROT,
        weight_decay: float | None = 0,
        *,
        kv_heads: int | None = None,
        dropout: float = 0.0,
        rotary: float | None = None,
        window: int | None = None,
    ) -> None:
        self._heads = positive(self, "heads", heads)
        self._kv_heads = heads if kv_heads is None else positive(self, "kv_heads", kv_heads)
        if heads % self._kv_heads:
            raise ValueError(
                f"MultiHeadAttention: kv_heads={kv_heads} does not divide {heads} heads; change one"
            )
        if isinstance(rotary, bool):
            raise TypeError(f"MultiHeadAttention: rotary is a base such as 10000, not {rotary}")
        self._causal = checked_causal("MultiHeadAttention", causal, window)
        self._dropout = checked_ratio("MultiHeadAttention", dropout)
        self._rotary, self._window = rotary, window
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
        columns = width + 2 * width // self._heads * (self._kv_heads or self._heads)
        self.params = {"w": self._weight(width, columns), "wo": self._weight(width, width)}
        if not self._ignore_bias:
            self.params.b = Variable(np.zeros((1, columns)))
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

    def forward(
        self,
        x: ArrayLike,
        memory: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        cache: KVCache | None = None,
    ) -> Node:
        params, heads, shape = self.params, self._heads, shape_of(x)
        w, b = self._matrix("w"), params.get("b")
        width = w.shape[0]
        self._check("x", shape, (*shape[:2], width))
        options: dict[str, Any] = {
            "causal": self._causal,
            "lengths": lengths,
            "mask": mask,
            "dropout": 0.0 if self.inference else self._dropout,
            "window": self._window,
            "bias": bias,
            "cache": cache,
        }
        base, depth = self._rotary, width // heads
        frequencies = None if base is None else geometric_frequencies(base, depth)
        steps = shape_of(x if memory is None else memory)[1:2]
        positions = None if cache is None or base is None else cache.length + np.arange(*steps)
        if cache is None and not (lengths is None and mask is None):
            if memory is None:
                x = _without_hidden_nan(x, (shape[0], heads, shape[1]), lengths, mask)
            else:
                memory = _without_hidden_nan(memory, (shape[0], heads, shape[1]), lengths, mask)
        if memory is None:
            options |= {"frequencies": frequencies, "positions": positions}
            y = packed_attention(linear(x, w, b), heads=(heads, self._kv_heads or heads), **options)
        else:
            q, k, v = self._project(x, memory, w, b)
            if frequencies is not None:
                q, k = (rotary(part, positions, frequencies=frequencies) for part in (q, k))
            y = as_node(merge_heads(attention(q, k, v, **options)))
        return linear(y, self._matrix("wo"), params.get("bo"))

    def _matrix(self, name: str) -> Node:
        """w or wo, as it acts."""
        return self.params[name]

    def _project(self, x: ArrayLike, memory: ArrayLike, w: Node, b: Node | None) -> list[Array]:
        """q from x, and k and v from the memory, cut into heads."""
        self._check("memory", shape_of(memory), shape_of(x))
        width, columns = w.shape
        edges = [0, width, (width + columns) // 2, columns]
        parts = [
            linear(source, w[:, start:stop], None if b is None else b[:, start:stop])
            for source, start, stop in zip((x, memory, memory), edges, edges[1:], strict=False)
        ]
        return [split_heads(part, part.shape[2] * self._heads // width) for part in parts]
