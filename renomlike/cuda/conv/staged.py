"""A method of ours in the shape of a cuDNN plan, which allocates nothing and so can be replayed."""

from collections.abc import Sequence
from typing import Any

from ...base import layout
from ..lowering import fusion
from ..lowering.pending import Buffer, Form, Pending, alone, form
from ..runtime import cupy
from ..types import Method, Value

_ALIGNMENT = 256


class Staged:
    """A method whose allocations are known, so that they can be cut from memory that it is given.

    Args:
        method: It must ask for the same sizes in every call.
        operands: The layouts of its two operands.
        output: The layout of its result.
        sizes: What it allocates, in order.
        kept: Which of those is the result.

    Attributes:
        workspace: The bytes of scratch memory that the others need.
    """

    def __init__(
        self, method: Method, operands: Sequence[Form], output: Form, sizes: list[int], kept: int
    ) -> None:
        self._method, self._operands, self.output, self.workspace = method, operands, output, 0
        self._blocks: list[tuple[int, int | None]] = []  # Each size, and its place in the scratch.
        for position, size in enumerate(sizes):
            self._blocks.append((size, None if position == kept else self.workspace))
            self.workspace += 0 if position == kept else size + -size % _ALIGNMENT

    def execute(self, a: Any, b: Any, out: Any, scratch: Any) -> None:
        """Run on the memory of the two operands, the result and the workspace."""
        blocks = self._blocks[::-1]

        def allocate(size: int) -> Any:
            expected, offset = blocks.pop()
            assert size == expected
            return out if offset is None else scratch + offset

        with cupy.cuda.using_allocator(allocate), alone():  # Other work would ask for memory too.
            self._method(*map(Buffer, self._operands, (a, b)))


def stage(method: Method, a: Pending, b: Pending) -> tuple[Value, Staged | None]:
    """Run a method on two Buffers, and watch what it allocates.

    Returns:
        The result, and the method staged; None if the result does not fill one allocation.
    """
    method(a, b)  # A first run may also allocate for timing, or for good.
    outer, sizes, memories = cupy.cuda.get_allocator(), [], []

    def allocate(size: int) -> Any:
        sizes.append(size)
        memories.append(outer(size))  # Kept, so that no address comes up twice.
        return memories[-1]

    with cupy.cuda.using_allocator(allocate):
        result = method(a, b)
    order = layout.channels_last(result.ndim)
    blocks = [(memory.ptr, size) for memory, size in zip(memories, sizes, strict=True)]
    result = fusion.force(result)
    whole = result.data.ptr, result.nbytes
    if whole not in blocks or not layout.is_dense(result, order):
        return result, None
    output = form(result.shape, result.dtype, order, (), 0)
    return result, Staged(method, (a.form, b.form), output, sizes, blocks.index(whole))
