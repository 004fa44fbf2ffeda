from ..layers.attention import MultiHeadAttention
from ..ops.attention import attention
from ..training.augment import RandomCrop, RandomFlip, RandomShift
from ..training.distributor import GPUDistributor, NdarrayDistributor, TimeSeriesDistributor
from ..training.events import DEFAULT_EVENTS
from ..training.history import EarlyStopping, History
from ..training.prefetch import prefetch
from ..training.trainer import Trainer
