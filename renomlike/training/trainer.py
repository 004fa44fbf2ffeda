"""The training loop."""

import cmath
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.scopes import Scope
from ..base.warnings import warn
from ..core import Node, modes
from ..cuda import runtime
from ..data import randomness
from ..io.atomic import FilePath
from ..layers.model import Model
from ..layers.parametrized import positive
from ..optimizers.rule_optimizer import RuleOptimizer
from ..optimizers.scaler import LossScaler
from ..transforms.capture import capture as captured
from . import checks, epoch, feed, inference, losses, rollback, trial
from .callbacks import Callback
from .events import DEFAULT_EVENTS, Events, Handler, Progress
from .history import EarlyStopping, History
from .interrupts import Interrupts
from .job import Job
from .meter import Meter
from .metrics import Accuracy, as_metrics
from .parallel import DataParallel
from .resume import Checkpoints, NotFinite


class Trainer:
    """Trains a model on batches of data, calling your handlers along the way.

    The events are ``start``; per epoch ``start_epoch``; per batch ``forward``, ``loss`` and
    ``backward``, each before that stage, ``grad`` before the update and ``updated``; then
    ``end_epoch``. Each has at most one handler, ``f(trainer)``, and any number of callbacks.

    Args:
        model: The model, built or not.
        num_epoch: How many epochs, those before a resume included.
        loss_func: ``loss_func(output, target)``, which gives one number.
        batch_size: Rows per batch, over all GPUs. None if the data is in batches already.
        optimizer: Without one, the gradient itself is subtracted.
        shuffle: Use a new order in each epoch.
        events: Handlers by name, in place of all of ``DEFAULT_EVENTS``.
        num_gpu: How many processes share each batch. Above 1 it needs ``mpiexec``.
        regularization: ``regularization(model)`` is added to the training loss.
        metrics: ``"accuracy"`` or functions of NumPy ``(output, target)`` that give a mean per
            row or a pair (total, count), in a list or by name in a dict.
        drop_last: Leave out a short last batch in training.
        callbacks: Instances of `Callback`, such as a `TensorBoard`.
        clipping: A `GradientClipping`, or any function to call on the `Grads` before the update.
        early_stopping: An `EarlyStopping`.
        checkpoint: A file to save the run to after each epoch, and on a signal or an error.
        checkpoint_every: Also save after every so many batches of an epoch.
        capture: Replay each training step as a CUDA graph.
        autocast: ``"bfloat16"``, or ``"float16"``, which also brings a `LossScaler`.
        prefetch: Upload each batch during the step before it.
        progress: False silences the default handlers.

    Attributes:
        epoch: The epoch, from 0.
        nth: The batch within it, from 0.
        steps: How many batches the run has trained on.
        data: The batch's inputs. Like ``targets``, ``outputs``, ``losses`` and ``grads`` it is a
            list of one item, this process's, which a handler may replace.
        history: The `History` of the latest run.

    Example:
        >>> x = np.random.randn(64, 2)
        >>> data = rm.NdarrayDistributor(x, (x[:, 0] > 0).astype(int))
        >>> trainer = rm.Trainer(
        ...     rm.Dense(2), 10, rm.softmax_cross_entropy, 16, rm.Sgd(), progress=False
        ... )
        >>> history = trainer.train(data)
        >>> history["train_loss"][-1] < history["train_loss"][0]
        True
    """

    _guarded_in_capture = (
        "model",
        "optimizer",
        "loss_func",
        "regularization",
        "clipping",
        "autocast",
    )
    callbacks: Sequence[Callback] = ()
    drop_last = _scoring = False

    def __init__(
        self,
        model: Model | DataParallel,
        num_epoch: int,
        loss_func: Callable[[Any, Any], Node],
        batch_size: int | None,
        optimizer: Any = None,
        shuffle: bool = True,
        events: Mapping[str, Handler] | None = None,
        num_gpu: int = 1,
        regularization: Callable[[Any], Any] | None = None,
        *,
        metrics: object = None,
        drop_last: bool = False,
        callbacks: Iterable[Callback] = (),
        clipping: Callable[[Any], Any] | None = None,
        early_stopping: EarlyStopping | None = None,
        checkpoint: FilePath | None = None,
        checkpoint_every: int | None = None,
        capture: bool = False,
        autocast: str | None = None,
        prefetch: bool = False,
        progress: bool = True,
    ) -> None:
        if not isinstance(model, Model | DataParallel):
            raise TypeError(f"Trainer: model must be an rm.Model, not {type(model).__name__}")
        with modes.autocast(autocast):
            self.autocast = modes.current.autocast
        self.num_epoch = 0 if num_epoch == 0 else positive(self, "num_epoch", num_epoch)
        self.batch_size = None if batch_size is None else positive(self, "batch_size", batch_size)
        self.loss_func, self.regularization, self.clipping = loss_func, regularization, clipping
        self.optimizer, self.shuffle, self.early_stopping = optimizer, shuffle, early_stopping
        self.checkpoint = checkpoint
        self.checkpoint_every = checkpoint_every and positive(
            self, "checkpoint_every", checkpoint_every
        )
        self.capture, self.prefetch, self.drop_last = capture, prefetch, drop_last
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        self.events = Events(DEFAULT_EVENTS if events is None else events)
        self._metrics = as_metrics(metrics)
        checks.check_settings(self)

        if isinstance(model, DataParallel) and num_gpu not in (1, model.size):
            model = model.wrapped
        if positive(self, "num_gpu", num_gpu) > 1 and not isinstance(model, DataParallel):
            model = DataParallel(model, num_gpu)
        self._parallel = parallel = model if isinstance(model, DataParallel) else None
        self.model: Model = model.wrapped if isinstance(model, DataParallel) else model
        self._rank, self.num_gpu = (0, 1) if parallel is None else (parallel.rank, parallel.size)
        self._progress = Progress(progress and self._rank == 0)
        self._scaler: LossScaler | None = None
        self.train_distributor: Any = None
        self.test_distributor: Any = None
        self.train_loss_list: list[float] = []
        self.test_loss_list: list[float] = []
        self._rewind()

    def _rewind(self) -> None:
        self.epoch = self.nth = self.steps = 0
        self.history, self._meter = History(), Meter(self._metrics)
        self._order_state: Any = None  # What this epoch's order was drawn from.
        self._stopping = self._scored = self._tried = False
        self._interrupts = Interrupts(self.checkpoint is not None, self.num_gpu == 1)
        self._files, self._statistics = Checkpoints(self), rollback.Statistics()
        self.data: list[Any] = []
        self.targets: list[Any] = []
        self.outputs: list[Any] = []
        self.losses: list[Any] = []
        self.grads: list[Any] = []

    # ---- For handlers ----

    @property
    def avg_train_loss(self) -> float:
        """The mean loss of this epoch so far. Reading it waits for the GPU."""
        self._meter.settle()
        return self._meter.scores()["loss"]

    def stop(self) -> None:
        """End the run after this epoch."""
        self._stopping = True

    def _fire(self, name: str) -> None:
        handler = self.events._handlers.get(name)
        if handler is not None:
            handler(self)
        for callback in self.callbacks:
            if callback._handles(name):
                getattr(callback, f"on_{name}")(self)

    def _handled(self, names: Iterable[str]) -> list[str]:
        own = self.events._handlers
        return [n for n in names if n in own or any(each._handles(n) for each in self.callbacks)]

    _require_score = checks.require_score

    # ---- Ranks ----

    @property
    def _job(self) -> Job | None:
        return self._parallel._job if self._parallel is not None and self.num_gpu > 1 else None

    def _gather(self, value: object) -> list[Any]:
        return [value] if self._job is None else self._job.meet("Trainer", value)

    def _once(self, function: Callable[[], Any]) -> Any:
        return function() if self._parallel is None else self._parallel.once(function)

    def _joint_scores(self, meter: Meter) -> dict[str, float]:
        meter.settle()
        # Each rank's part scales alike with their sum, so each is left with the means of all.
        meter.totals = np.mean(self._gather(meter.totals), axis=0)
        return meter.scores()

    # ---- Training ----

    def train(
        self,
        train_distributor: object,
        test_distributor: object = None,
        resume: bool | FilePath = False,
        *,
        override_settings: bool = False,
    ) -> History:
        """Run the epochs, and return the `History`.

        With a ``checkpoint``, the finished steps are saved before Ctrl-C, SIGTERM, SIGHUP or an
        error has its usual effect.

        Args:
            train_distributor: A distributor, or anything with ``batch(batch_size, shuffle)``; a
                data set with ``len`` and ``[i]``; an iterable of batches, such as PyTorch's
                ``DataLoader``; or a function that returns one.
            test_distributor: The same, to score after each epoch.
            resume: A checkpoint to go on from. True means ``checkpoint``, if that file exists yet.
            override_settings: Where the optimizer's settings or the model's freezing differ from
                when the run began, as with a lower rate, use those instead of the checkpoint's.

        Raises:
            FloatingPointError: A training loss was not finite.
        """
        self.train_distributor, self.test_distributor = train_distributor, test_distributor
        checks.check_run(self, resume)
        self._rewind()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._interrupts)
            stack.callback(self._fire, "end")
            stack.callback(self._progress.close)
            if self.model.inference:  # Otherwise keep any parts that the user has switched.
                stack.enter_context(self.model._inferring(False))
            try:
                self._files.start(resume, override_settings)
                self._train_epochs()
            except BaseException as error:
                self._files.rescue(error)
                raise
            rule = self.early_stopping
            if rule and rule.save_best and rule.best_epoch(self.history) >= 0:
                self.model.load(rule.save_best)
        return self.history

    def _feed(self) -> feed.Feed:
        return feed.Feed("train", self.train_distributor, self.batch_size)

    def _train_epochs(self) -> None:
        step = captured(self._step) if self.capture else self._step
        if self._parallel is not None:
            self._parallel.broadcast()
        while self.epoch < self.num_epoch and (self.nth or not self._stopping):
            self._train_epoch(step)
            self._end_epoch()
            self._files.note_progress()
            self._pause(save=True)

    @property
    def _updater(self) -> Any:
        """The optimizer, inside a loss scaler if it needs one."""
        if self.autocast != "float16" or isinstance(self.optimizer, LossScaler):
            return self.optimizer
        if self._scaler is None or self._scaler.optimizer is not self.optimizer:
            self._scaler = LossScaler(self.optimizer)
        return self._scaler

    def _train_epoch(self, step: Callable[..., Any]) -> None:
        if self.nth == 0:  # Else it is resumed, and the checkpoint has seen to this.
            self._meter = Meter(self._metrics)
            self._fire("start_epoch")
            self._order_state = self._once(lambda: randomness.state(self.train_distributor))
        data, start = self._feed(), self._order_state if self.nth or self._rank else None
        with epoch.batches(self, data, True, start, self._files.opened) as batches:
            for batch in self._interrupts.waiting_for(batches):
                if not self._tried:
                    self._tried = trial.run(self, data, batch)
                self._train_batch(step, batch)
                self._pause(
                    save=bool(self.checkpoint_every and not self.nth % self.checkpoint_every)
                )
        if self.nth == 0:
            raise ValueError(f"Trainer: the train data gave no batch in epoch {self.epoch + 1}")

    def _train_batch(self, step: Callable[..., Any], batch: epoch.Batch) -> None:
        self.outputs, self.losses, self.grads = [], [], []
        self._interrupts.locked = self.capture  # A replay has its update inside.
        with self._statistics:
            output, loss, terms = step(*batch)
        self.steps += 1
        try:
            if self.capture:
                self.data, self.targets, self.grads = [batch.x], [batch.y], []
                self.outputs, self.losses = [output], [loss]
            self._meter.add(self.nth, loss, terms, output, self.targets[0], batch.rows)
            self._interrupts.locked = False
            self._require_finite()
            self._fire("updated")
        finally:  # The weights have changed, so a resumed run must not take this batch again.
            self.nth += 1
            self._files.note_progress()
            self._interrupts.locked = False

    def _loss(self, output: object, target: object, share: float) -> tuple[Node, list[losses.Term]]:
        accuracy = Accuracy in map(type, self._metrics.values())
        return losses.watched(self.loss_func, output, target, self._job, share, accuracy)

    def _step(
        self, x: object, y: object, rows: int, share: float
    ) -> tuple[Any, Node, list[losses.Term]]:
        self.data, self.targets = [x], [y]
        parallel, updater = self._parallel, self._updater
        self._fire("forward")
        with (self.model if parallel is None else parallel).train(), self._precision():
            self._statistics.note(self.model)
            self.outputs = [feed.run(self.model, self.data[0])]
            self._fire("loss")
            loss, terms = self._loss(self.outputs[0], self.targets[0], share)
            if self.regularization is not None:
                loss = loss + self.regularization(self.model)
        self.losses = [loss]
        self._fire("backward")
        loss = self.losses[0]
        if not (isinstance(loss, Node) and loss.size == 1 and loss._tracked):
            raise ValueError(
                f"Trainer: the loss, a {type(loss).__name__} {np.shape(loss)}, must be one number "
                "with a path back to the weights; reduce it with rm.mean, and keep to ops on Nodes"
            )
        if not runtime.active and not cmath.isfinite(loss._host_value().item()):
            raise self._not_finite(self.nth, float(loss), "The weights were not updated with it")
        grads = (updater.scale(loss) if isinstance(updater, LossScaler) else loss).grad()
        self.grads = [grads if parallel is None else parallel.average(grads, rows)]
        self._fire("grad")
        if self.clipping is not None:
            self.clipping(self.grads[0])
        self._update(self.grads[0].update, updater)
        return self.outputs[0], loss, terms

    def _update(self, change: Callable[..., None], *arguments: object) -> None:
        self._interrupts.locked = self._files.torn = True
        change(*arguments)
        self._files.torn = False

    def _precision(self) -> contextlib.AbstractContextManager[None]:
        return modes.autocast(self.autocast) if self.autocast else contextlib.nullcontext()

    def _not_finite(self, nth: int, loss: float, weights: str) -> NotFinite:
        return NotFinite(
            f"Trainer: the loss is {loss} in epoch {self.epoch + 1}, batch {nth + 1}. {weights}. "
            "Check the data for NaN, lower the learning rate or clip the gradients; "
            "rm.debug_nan() names the op that fails first"
        )

    def _require_finite(self, settle: bool = False) -> None:
        if settle:
            self._meter.settle()
        if self._meter.bad is not None:
            weights = "The GPU has already updated the weights with it, but no checkpoint has them"
            raise self._not_finite(*self._meter.bad, weights)

    def _pause(self, save: bool = False) -> None:
        """Between two batches: save if it is due, and act on a signal that any rank has had."""
        received = max(self._gather(self._interrupts.received))
        if save or received:
            self._files.save()
        if received:
            self._interrupts.deliver(received)

    def _end_epoch(self) -> None:
        self._require_finite(settle=True)
        if isinstance(updater := self._updater, RuleOptimizer | LossScaler):
            self._update(updater.flush)
            self._interrupts.locked = False
        self._files.hold()
        self._record("train", self._joint_scores(self._meter))
        self._scored, rule = False, self.early_stopping
        if self._needs_scores:
            self._score_test_set()
        self._progress.close()
        self._fire("end_epoch")
        if rule and rule.save_best and rule.best_epoch(self.history) == self.epoch:
            self._files.save_best(rule.save_best)
        stopping = self._stopping or bool(rule and rule.should_stop(self.history))
        self._stopping = any(self._gather(stopping))
        self.epoch, self.nth = self.epoch + 1, 0

    def _record(self, part: str, scores: dict[str, float]) -> None:
        for name, value in scores.items():
            values = self.history.setdefault(f"{part}_{name}", [])
            # A score that begins late, as after a resume, must still lie at its epoch's place.
            values += [np.nan] * (self.epoch - len(values)) + [value]

    # ---- Inference ----

    @property
    def _needs_scores(self) -> bool:
        return bool(self._metrics or self.early_stopping or self.callbacks)

    def _score_test_set(self) -> None:
        if self.test_distributor is not None and not self._scored:
            with Scope(self, _scoring=True):
                scores = self.evaluate(self.test_distributor)
            if not np.isfinite(scores["loss"]):
                warn(
                    f"Trainer: the test loss is {scores['loss']}, which never counts as an "
                    "improvement; check the test data for NaN",
                    RuntimeWarning,
                )
            self._record("test", scores)
            self._scored = True

    def evaluate(self, distributor: object) -> dict[str, float]:
        """The mean loss and the metrics, in inference mode. Every rank must call it."""
        if self._parallel is not None:
            self._parallel._share_state()
        between = self._pause if self._scoring else None  # A handler may be in a step's middle.
        return self._joint_scores(inference.measure(self, distributor, between))

    def test(self, data: object) -> Any:
        """The outputs for the inputs ``data``, computed batch by batch in inference mode.

        A tuple or dict of outputs gives a tuple or dict of arrays, each joined along its first
        axis. A distributor stands for its inputs, in order and untransformed, and so does a
        loader of batches. Any other data set must hold inputs alone.
        """
        return inference.predict(self, data)
