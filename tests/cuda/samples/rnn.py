import numpy as np

from renomlike.cuda.kernels import blocks
from renomlike.cuda.runtime import compiler

SAMPLES = {
    "blocks.cu": [blocks.macros((3, 1), (np.dtype(np.float16), np.dtype(np.float32)))],
    "pad_rows.cu": [compiler.define(S=stored) for stored in ("float", "BFloat16")],
    "rnn_weights.cu": [
        compiler.define(T="double", V=1, S="double", W="double"),
        compiler.define(T="float", V=1, S="BFloat16", W="float"),
        compiler.define(T="float", V=1, S="Half", W="Half"),
    ],
    "step_mask.cu": [compiler.define(T="float", V=1, L=kind) for kind in ("long long", "Half")],
}
