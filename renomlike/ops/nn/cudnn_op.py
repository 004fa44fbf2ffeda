"""Ops that cuDNN runs on the GPU, unless it refuses or timing finds a kernel of ours faster."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from ... import config
from ...core import Op
from ...core.grads import Grads
from ...core.storage import raw_of
from ...cuda import runtime
from ...cuda.cudnn import cudnn_handler, with_fallback
from ...cuda.lowering import fusion
from ...cuda.runtime import autotune
from ...cuda.types import Value


class FromCudnn(tuple):
    """What a forward pass on cuDNN keeps. Our own backward pass can work from it too."""


@runtime.per_device
def _choices() -> dict[tuple, bool]:
    return {}


class CudnnOp(Op):
    """An op with two pairs of GPU passes: cuDNN's, which take the handle first, and our own.

    A forward pass takes the inputs and the options, and gives the result and what it keeps. A
    backward pass takes dy, what was kept, the result and the inputs as far as ``reads`` names
    them, and the options; it gives a gradient for each input.

    Attributes:
        _in_trials: Options that replace those with side effects while the passes are timed.
    """

    _lazy = True
    _in_trials: ClassVar[Mapping[str, Any]] = {}

    _cudnn_forward: ClassVar[Callable[..., tuple[Value, FromCudnn]]]
    _cudnn_backward: ClassVar[Callable[..., Sequence[Value]]]
    _own_forward: ClassVar[Callable[..., tuple[Value, Any]]]
    _own_backward: ClassVar[Callable[..., Sequence[Value]]]

    @classmethod
    def _oper_gpu(cls, *inputs: Any, **options: object) -> Any:
        if config.use_cudnn and config.fusion and cls._ours_is_faster(inputs, options):
            return cls._own_forward(*inputs, **options)
        return with_fallback(cls._cudnn_forward, cls._own_forward, *inputs, **options)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        kept, options = self._record.extra, self._record.options
        values = raw_of(dy, self.dtype), kept, *self._saved()
        if type(kept) is FromCudnn:
            gradients = with_fallback(self._cudnn_backward, self._own_backward, *values, **options)
        else:
            gradients = self._own_backward(*values, **options)
        self._send(context, gradients)

    @staticmethod
    def _settings(inputs: tuple, options: dict[str, object]) -> tuple:
        """What the passes' speed depends on, apart from the first input."""
        return tuple(options.values())

    @classmethod
    def _ours_is_faster(cls, inputs: tuple, options: dict[str, object]) -> bool:
        x, choices = inputs[0], _choices()
        kind = cls._settings(inputs, options), fusion.natural_order(x), fusion.is_waiting(x)
        key = cls, x.shape, x.dtype, kind, config.snapshot()
        if key not in choices:
            problem = cls.__name__, autotune.bucket(*x.shape), x.dtype.name, *kind
            winner = autotune.recall(problem)
            if winner is None and autotune.enabled() and 0 not in x.shape:
                winner = cls._time(problem, inputs, {**options, **cls._in_trials})
            choices[key] = winner == "ours"
        return choices[key]

    @classmethod
    def _time(cls, problem: tuple, inputs: tuple, options: dict[str, object]) -> str:
        """Time both pairs with their neighbours: what x still waits for, and a reader of y."""

        def trial(passes: tuple[Any, ...]) -> None:
            (forward, backward, *handle), values = passes, list(map(fusion.twin, inputs))
            y, kept = forward(*handle, *values, **options)
            dx, *_ = backward(*handle, fusion.copy(y), kept, y, *values, **options)
            fusion.force(dx)

        with cudnn_handler() as handle:
            candidates = {
                "cudnn": (cls._cudnn_forward, cls._cudnn_backward, handle),
                "ours": (cls._own_forward, cls._own_backward),
            }
            return autotune.fastest(problem, candidates, trial)
