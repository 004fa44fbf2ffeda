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
from ..tools.debug_graph import (
    BUILD_MODEL_GRAPH,
    DEBUG_GRAPH_INIT,
    DEBUG_NODE_GRAPH,
    DEBUG_NODE_STAT,
    SET_MODEL_GRAPH,
)
from ..tools.nan import debug_nan
from ..tools.picture import draw_graph
from ..tools.profiler import profile
from ..tools.replay import ReplayBuffer
from ..tools.searchers import BayesSearcher, GridSearcher, RandomSearcher
