"""Define-by-run automatic differentiation and neural networks on NumPy arrays, CPU or GPU."""

from types import ModuleType as _ModuleType
from typing import Any as _Any

from . import config, cuda, ops
from .base.warnings import GradientWarning
from .compat import moved as _moved
from .core import (
    BinOp,
    Grads,
    Node,
    Op,
    UnaryOp,
    Variable,
    autocast,
    constant,
    no_grad,
    strict,
    to_value,
)
from .cuda import GPUValue, get_gpu, has_cuda, is_cuda_active, set_cuda_active
from .data.augment import RandomCrop, RandomFlip, RandomShift
from .data.collate import PadCollate
from .data.distributor import GPUDistributor, NdarrayDistributor, TimeSeriesDistributor
from .data.fashion import fashion_mnist
from .data.idx import read_mnist
from .data.prefetch import prefetch
from .io.checkpoint import load_checkpoint, save_checkpoint
from .io.dlpack import from_dlpack
from .io.onnx import export_onnx
from .io.pytorch import load_pytorch, to_pytorch
from .io.safetensors import load_safetensors, save_safetensors
from .layers.activation import (
    ClippedRelu,
    Elu,
    Gelu,
    Hard_Tanh,
    HardSigmoid,
    LeakyRelu,
    LogSoftmax,
    Maxout,
    Mish,
    PRelu,
    Relu,
    Relu6,
    Selu,
    Sigmoid,
    Softmax,
    Softplus,
    Softsign,
    Swish,
    Tanh,
)
from .layers.attention import MultiHeadAttention
from .layers.batch_norm import (
    BATCH_NORMALIZE_ELEMENTWISE,
    BATCH_NORMALIZE_FEATUREMAP,
    BatchNormalize,
)
from .layers.conv import Conv1d, Conv2d, Conv3d, ConvNd, Deconv2d, DeconvNd, GroupConv2d
from .layers.dense import Dense, Flatten
from .layers.dropout import Dropout, SpatialDropout
from .layers.embedding import Embedding, Lookup
from .layers.initializers import (
    Constant,
    Gaussian,
    GlorotNormal,
    GlorotUniform,
    HeNormal,
    HeUniform,
    Initializer,
    Orthogonal,
    Uniform,
)
from .layers.loss import (
    ClippedMeanSquaredError,
    CrossEntropy,
    MeanSquaredError,
    SigmoidCrossEntropy,
    SmoothedL1,
    SoftmaxCrossEntropy,
)
from .layers.model import Model
from .layers.norm import GroupNormalize, L2Norm, LayerNorm, LayerNormalize, RMSNorm, WeightNormalize
from .layers.parametrized import Parametrized
from .layers.pool import (
    AveragePool1d,
    AveragePool2d,
    AveragePool3d,
    AveragePoolNd,
    ChannelPool,
    GlobalAveragePool,
    L2PoolNd,
    Lrn,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    MaxPoolNd,
)
from .layers.recurrent import Gru, Lstm, PeepholeLstm, Rnn, TreeLstm
from .layers.sequence import ChainedLSTM, SequenceGru, SequenceLstm, SequenceRnn
from .layers.sequential import Sequential
from .layers.unpool import (
    AverageUnPool2d,
    AverageUnPoolNd,
    MaxUnPool2d,
    MaxUnPoolNd,
    RoiPool2d,
    Upsample,
)
from .models.loading import from_pretrained
from .models.lora import add_lora, merge_lora
from .models.resnet import ResNet18
from .ops.array.index import index_add, index_set
from .ops.array.shape import concat, flatten, reshape
from .ops.linalg.matmul import dot, linear
from .ops.math.arithmetic import where
from .ops.math.elementwise import exp, log, sqrt, square, tanh
from .ops.math.extremes import amax, amin
from .ops.math.reduce import mean, sum
from .ops.nn.activation import (
    clipped_relu,
    elu,
    hard_sigmoid,
    hard_tanh,
    leaky_relu,
    maxout,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    softplus,
    softsign,
    swish,
)
from .ops.nn.attention import KVCache, attention
from .ops.nn.conv import conv, deconv
from .ops.nn.ctc import ctc_loss
from .ops.nn.gelu import gelu
from .ops.nn.lookup import embedding, lookup, select_item
from .ops.nn.loss import (
    clipped_mean_squared_error,
    cmse,
    cross_entropy,
    mean_squared_error,
    mse,
    sgce,
    sigmoid_cross_entropy,
    smoothed_l1,
)
from .ops.nn.lrn import lrn
from .ops.nn.norm import group_normalize, l2_norm, layer_norm, rms_norm
from .ops.nn.pooling.pool import (
    average_pool2d,
    average_poolnd,
    channel_pool,
    global_average_pool,
    l2_poolnd,
    max_pool2d,
    max_poolnd,
)
from .ops.nn.pooling.roi import roi_pool2d
from .ops.nn.pooling.unpool import (
    average_unpool2d,
    average_unpoolnd,
    max_unpool2d,
    max_unpoolnd,
    pool_indices,
    unpool_by_indices,
)
from .ops.nn.random import dropout, sample_gaussian, set_renom_seed, spatial_dropout
from .ops.nn.rotary import rotary
from .ops.nn.sampling import argmax, sample, top_k
from .ops.nn.softmax import log_softmax, logsumexp, softmax
from .ops.nn.softmax_loss import smce, softmax_cross_entropy
from .ops.nn.upsample import upsample
from .ops.pointwise import Pointwise
from .ops.segments import segment_max, segment_mean, segment_softmax, segment_sum
from .ops.sparse import sparse_matmul
from .optimizers.averaging import MovingAverage
from .optimizers.base import Optimizer
from .optimizers.clipping import GradientClipping
from .optimizers.rules import Adadelta, Adagrad, Adam, Adamax, AdamW, ClampedSgd, Rmsprop, Sgd
from .optimizers.scaler import LossScaler
from .optimizers.schedules import CosineSchedule, StepSchedule, WarmupSchedule
from .tools.debug_graph import (
    BUILD_MODEL_GRAPH,
    DEBUG_GRAPH_INIT,
    DEBUG_NODE_GRAPH,
    DEBUG_NODE_STAT,
    SET_MODEL_GRAPH,
)
from .tools.gradcheck import gradcheck
from .tools.nan import debug_nan
from .tools.picture import draw_graph
from .tools.profiler import profile
from .tools.replay import ReplayBuffer
from .tools.searchers import BayesSearcher, GridSearcher, RandomSearcher
from .training.callbacks import Callback, ReduceOnPlateau
from .training.events import DEFAULT_EVENTS
from .training.history import EarlyStopping, History
from .training.parallel import DataParallel
from .training.tensorboard import TensorBoard
from .training.trainer import Trainer
from .transforms.batching import vmap
from .transforms.capture import capture
from .transforms.derivatives import grad, jvp, value_and_grad, vjp
from .transforms.jacobians import hessian, jacobian
from .transforms.recompute import recompute

_moved.install()

__version__ = "0.1.0"
__all__ = ["config", "cuda"] + [
    name for name, value in globals().items() if name[0] != "_" and type(value) is not _ModuleType
]


def __getattr__(name: str) -> _Any:
    if name == "precision":
        return config.precision
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
