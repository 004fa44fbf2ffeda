"""A moving average of a model's weights."""

import copy
from typing import Any

from ..base.dtypes import FLOAT32
from ..core import modes
from ..layers import weights
from ..layers.model import Model
from . import checks


class MovingAverage(Model):
    """A copy of a model whose parameters are an exponential moving average of the model's.

    Call `update` after each step, and call the average itself to predict. The first update copies
    the weights; each later one makes them ``decay * average + (1 - decay) * weight``. Other state,
    such as batch norm's statistics, is copied. 16-bit weights are averaged in float32.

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
        self.decay, self._started = checks.number(self, "decay", decay), False
        self.model = copy.deepcopy(model).freeze()
        self.set_models(inference=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def update(self, model: Model) -> None:
        """Move the average towards the model's present weights."""
        rate = 1 - checks.number(self, "decay", self.decay)
        with modes.no_grad():
            weights.copy_into("MovingAverage", self.model, model, rate if self._started else 1)
        if not self._started:
            narrow = [slot for slot in weights.slots(self.model) if slot.node.itemsize == 2]
            weights.cast(narrow, FLOAT32)
            self._started = bool(self.model.parameters())
