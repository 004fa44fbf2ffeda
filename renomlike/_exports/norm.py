from ..exchange.dlpack import from_dlpack
from ..layers.batch_norm import (
    BATCH_NORMALIZE_ELEMENTWISE,
    BATCH_NORMALIZE_FEATUREMAP,
    BatchNormalize,
)
from ..layers.norm import (
    GroupNormalize,
    L2Norm,
    LayerNorm,
    LayerNormalize,
    RMSNorm,
    WeightNormalize,
)
from ..ops.norm import group_normalize, l2_norm, layer_norm, rms_norm
from ..tools.gradcheck import gradcheck
from ..training.recompute import recompute
