import numpy as np

from renomlike.cuda.kernels import blocks, rows
from renomlike.cuda.runtime import compiler

SAMPLES = {
    "blocks.cu": [blocks.macros((3, 1), (np.dtype(np.float16), np.dtype(np.float32)))],
    "pad_rows.cu": [compiler.define(S=stored) for stored in ("float", "BFloat16")],
    "rnn_weights.cu": [
        compiler.define(T="double", V=1, S="double", W="double"),
        compiler.define(T="float", V=1, S="BFloat16", W="float"),
        compiler.define(T="float", V=1, S="Half", W="Half"),
    ],
    "stack_rows.cu": [rows.macros(2), rows.macros(8)],
    "step_mask.cu": [compiler.define(T="float", V=1, L=kind) for kind in ("long long", "Half")],
}
