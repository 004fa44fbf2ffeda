from ..optimizers.base import Optimizer
from ..optimizers.clipping import GradientClipping
from ..optimizers.rules import Adadelta, Adagrad, Adam, Adamax, AdamW, ClampedSgd, Rmsprop, Sgd
from ..optimizers.scaler import LossScaler
from ..optimizers.schedules import CosineSchedule, StepSchedule, WarmupSchedule
from ..training.checkpoint import load_checkpoint, save_checkpoint
