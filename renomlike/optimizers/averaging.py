"""A moving average of a model's weights."""

import copy
from typing import Any

from ..base.dtypes import FLOAT32
from ..core import Variable
from ..cuda import runtime
from ..layers.model import Model, weights
from . import checks, formulas
from .rule_optimizer import RuleOptimizer


class _Pull(RuleOptimizer):
    """Averaging as an update, and so in one launch: the "gradient" is the weight to follow."""

    _rule, _slots = staticmethod(formulas.pull), 0
    _SETTINGS, _decoupled = ("lr",), True
    kept = 1.0

    def __init__(self) -> None:
        super().__init__(weight_decay=1)

    @property
    def _lr(self) -> float:
        return 1 - self.kept


class MovingAverage(Model):
    """A copy of a model whose parameters are an exponential moving average of the model's.

    Call `update` after each step, and call the average itself to predict. The first update copies
    the weights, unless an average was loaded; each later one makes them
    ``decay * average + (1 - decay) * weight``. Other state, such as batch norm's statistics, is
    copied. 16-bit weights are averaged in float32.

    It is a Model, so it can be saved, also beside the model in one checkpoint.

    Args:
        model: The model to follow, built or not.
        decay: The weight of the old average, from 0 to 1. It can be assigned between steps.

    Attributes:
        model: The copy, frozen and in inference mode. ``trained.copy_params(average.model)``
            adopts it.

    Example:
        >>> layer = rm.Dense(1, input_size=(1,), initializer=rm.Constant(4))
        >>> average = rm.MovingAverage(layer, decay=0.75)
        >>> average.update(layer)
        >>> layer.params.w.copy_from([[8]])
        >>> average.update(layer)
        >>> float(average(np.ones((1, 1)))[0, 0])
        5.0
    """

    SERIALIZED = ("decay", "_started")

    def __init__(self, model: Model, decay: float = 0.999) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"MovingAverage: needs a Model, not {type(model).__name__}")
        self._pull, self._started, self.decay = _Pull(), False, decay
        self.model = copy.deepcopy(model).freeze()
        self.set_models(inference=True)

    @property
    def decay(self) -> float:
        return self._pull.kept

    @decay.setter
    def decay(self, value: float) -> None:
        self._pull.kept = checks.number(self, "decay", value)

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self.model(*args, **kwargs)

    def update(self, model: Model) -> None:
        """Move the average towards the model's present weights."""
        if not self._started:
            is_resumed = self.model.params._is_loaded
            runtime.lasting(lambda: self._start(self.model if is_resumed else model))
            if not is_resumed:
                return
        pairs = weights.copy_into("MovingAverage", self.model, model, but_parameters=True)
        for ours, theirs in pairs:  # The kernel walks both in the order of their memory.
            if isinstance(theirs, Variable) and (arrangement := theirs._forms.arrangement):
                ours._arrange(arrangement)
        values = [theirs._value(runtime.active) for _, theirs in pairs]
        self._pull._update([ours for ours, _ in pairs], values)

    def _start(self, model: Model) -> None:
        weights.copy_into("MovingAverage", self.model, model)
        narrow = [slot for slot in weights.slots(self.model) if slot.node.itemsize == 2]
        weights.cast(narrow, FLOAT32)
        self._started = bool(self.model.parameters())
