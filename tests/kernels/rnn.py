import numpy as np

from renomlike.cuda import blocks, kernels

SAMPLES = {
    "blocks.cu": [blocks.macros((3, 1), (np.dtype(np.float16), np.dtype(np.float32)))],
    "pad_rows.cu": [kernels.define(S=stored) for stored in ("float", "BFloat16")],
    "rnn_weights.cu": [
        kernels.define(T="double", V=1, S="double", W="double"),
        kernels.define(T="float", V=1, S="BFloat16", W="float"),
        kernels.define(T="float", V=1, S="Half", W="Half"),
    ],
    "step_mask.cu": [kernels.define(T="float", V=1, L=kind) for kind in ("long long", "Half")],
}
