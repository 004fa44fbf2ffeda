"""Values that other libraries compute. SciPy and CuPy are not imported until they are used."""

from types import ModuleType
from typing import Any

import numpy as np

from ..base import packages, trees
from ..core import Grads, Op, modes
from ..core.node import as_constant
from ..cuda import arrays, runtime, solvers


class External(Op):
    """An op whose values a library computes. On the GPU its gradient formulas are given Nodes.

    So they fuse and can be captured, which they could not on CuPy's arrays.
    """

    _lazy = True

    def _backward_gpu(self, context: Grads, dy: Any, **kwargs: object) -> None:
        nodes = trees.map_leaves(lambda x: x if x is None else as_constant(x), dy)
        with modes.using(in_backward=True, interceptors=()):
            self._backward_recorded(context, nodes)


def scipy_module(name: str) -> ModuleType:
    return packages.require("renomlike.scipy", f"scipy.{name}", "scipy")


def compute(xp: ModuleType, module: str, name: str, *args: Any, **options: Any) -> Any:
    """``scipy.module.name(...)`` on either device. What CuPy lacks makes a trip to the host."""
    if xp is np:
        return getattr(scipy_module(module), name)(*args, **options)
    if function := solvers.scipy_function(module, name, any(map(np.iscomplexobj, args))):
        return function(*args, **options)
    runtime.refuse_in_capture(f"calls scipy.{module}.{name} on the host, as CuPy lacks it")
    on_host = [runtime.download(x) if runtime.is_cupy(x) else x for x in args]
    results = compute(np, module, name, *on_host, **options)
    return trees.map_leaves(lambda y: arrays.to_device(y, True), results)
