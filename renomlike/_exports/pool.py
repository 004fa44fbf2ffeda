from ..layers.pool import (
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
from ..ops.lrn import lrn
from ..ops.pool import (
    average_pool2d,
    average_poolnd,
    channel_pool,
    global_average_pool,
    l2_poolnd,
    max_pool2d,
    max_poolnd,
)
