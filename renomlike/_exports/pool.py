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
from ..layers.unpool import (
    AverageUnPool2d,
    AverageUnPoolNd,
    MaxUnPool2d,
    MaxUnPoolNd,
    RoiPool2d,
    Upsample,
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
from ..ops.roi import roi_pool2d
from ..ops.unpool import (
    average_unpool2d,
    average_unpoolnd,
    max_unpool2d,
    max_unpoolnd,
    pool_indices,
    unpool_by_indices,
)
from ..ops.upsample import upsample
