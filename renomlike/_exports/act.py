from ..exchange.onnx import export_onnx
from ..exchange.pytorch import load_pytorch
from ..exchange.resnet import ResNet18
from ..exchange.safetensors import load_safetensors, save_safetensors
from ..layers.activation import (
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
from ..layers.dropout import Dropout, SpatialDropout
from ..layers.embedding import Embedding, Lookup
from ..layers.loss import (
    ClippedMeanSquaredError,
    CrossEntropy,
    MeanSquaredError,
    SigmoidCrossEntropy,
    SmoothedL1,
    SoftmaxCrossEntropy,
)
from ..ops.activation import (
    clipped_relu,
    elu,
    hard_sigmoid,
    hard_tanh,
    leaky_relu,
    maxout,
    mish,
    prelu,
    relu6,
    selu,
    sigmoid,
    softplus,
    softsign,
    swish,
)
from ..ops.gelu import gelu
from ..ops.lookup import embedding, lookup, select_item
from ..ops.loss import (
    clipped_mean_squared_error,
    cmse,
    cross_entropy,
    mean_squared_error,
    mse,
    sgce,
    sigmoid_cross_entropy,
    smoothed_l1,
)
from ..ops.random import dropout, sample_gaussian, set_renom_seed, spatial_dropout
from ..ops.softmax import log_softmax, logsumexp, softmax
from ..ops.softmax_loss import smce, softmax_cross_entropy
