"""Experience replay for reinforcement learning."""

from typing import Any

import numpy as np

from .. import config
from ..base.checks import is_integer, is_within
from ..core import to_value

_FIELDS = ("prestate", "action", "reward", "state", "terminal")


def _shape(name: str, size: Any) -> tuple[int, ...]:
    lengths = tuple(size) if hasattr(size, "__len__") else (size,)
    if not all(map(is_integer, lengths)):
        raise ValueError(f"ReplayBuffer: {name} must be a length or a shape, not {size!r}")
    return tuple(map(int, lengths))


class ReplayBuffer:
    """The latest transitions of an agent. Once it is full, each new one replaces the oldest.

    Values are copied and keep their type, so uint8 frames stay small until they are sampled.

    Args:
        action_space_size: The length or shape of one action.
        state_size: The length or shape of one state.
        buffer_size: How many transitions to keep.

    Example:
        >>> buffer = rm.ReplayBuffer(1, 2, buffer_size=2)
        >>> for step in range(3):
        ...     buffer.store([0, 0], [1], step, [0, 1], False)
        >>> prestates, actions, rewards, states, terminals = buffer.get_minibatch(2, shuffle=False)
        >>> rewards
        array([1., 2.], dtype=float32)
    """

    def __init__(self, action_space_size: Any, state_size: Any, buffer_size: Any = 1e5) -> None:
        if not is_within(buffer_size, 1):
            raise ValueError(f"ReplayBuffer: buffer_size must be from 1, not {buffer_size!r}")
        state = _shape("state_size", state_size)
        self._shapes = state, _shape("action_space_size", action_space_size), (), state, ()
        self._capacity = int(buffer_size)
        self._transitions: list[list[np.ndarray]] = []
        self._oldest = 0

    def __len__(self) -> int:
        return len(self._transitions)

    def store(self, prestate: Any, action: Any, reward: Any, state: Any, terminal: Any) -> None:
        """Add one transition: in ``prestate``, ``action`` gave ``reward`` and led to ``state``."""
        transition, given = [], (prestate, action, reward, state, terminal)
        for name, shape, value in zip(_FIELDS, self._shapes, given, strict=True):
            array = np.array(to_value(value))
            lengths = [n for n in shape if n != 1]
            if array.dtype.kind not in "biuf" or list(array.squeeze().shape) != lengths:
                raise ValueError(
                    f"ReplayBuffer: {name} is {array.dtype} {array.shape} but must be numbers of "
                    f"shape {shape}; store one transition at a time"
                )
            transition.append(array.reshape(shape))
        if len(self) < self._capacity:
            self._transitions.append(transition)
        else:
            self._transitions[self._oldest] = transition
            self._oldest = (self._oldest + 1) % self._capacity

    def get_minibatch(self, batch_size: Any = 32, shuffle: bool = True) -> tuple[np.ndarray, ...]:
        """``(prestates, actions, rewards, states, terminals)``, with one row per transition.

        The transitions are distinct, and fewer than ``batch_size`` if the buffer holds fewer. They
        are drawn from ``np.random`` or, without ``shuffle``, are the oldest, in order. Terminals
        are bool and the rest are in ``precision``.
        """
        if not is_integer(batch_size):
            raise ValueError(f"get_minibatch: batch_size must be from 1, not {batch_size!r}")
        count = min(int(batch_size), len(self))
        positions: Any = range(count)
        if shuffle:
            # The global generator would permute the whole buffer to draw a few.
            rng = np.random.default_rng(np.random.randint(2**31))
            positions = rng.choice(len(self), count, replace=False)
        rows = [self._transitions[(self._oldest + i) % len(self)] for i in positions]
        dtypes = [config.precision] * 4 + [bool]
        return tuple(
            np.array([row[j] for row in rows], dtype).reshape(count, *shape)
            for j, (dtype, shape) in enumerate(zip(dtypes, self._shapes, strict=True))
        )
