import numpy as np

from renomlike.base.dtypes import bfloat16
from renomlike.cuda.conv import depthwise, patches

PATCHES = patches.Patches((1, 8, 224, 224), (2, 2), (2, 2), (3, 3), (1, 1), (115, 115), 1, 32)
WINDOW = patches.window_macros(PATCHES, S=bfloat16())
SAMPLES = {
    "unfold.cu": [WINDOW + "#define RUN 8\n#define COLUMNS 8\n"],
    "conv_direct.cu": [WINDOW + "#define OUT 64\n#define THREADS 128\n"],
    "fold.cu": ["#define T float\n#define V 8\n" + WINDOW],
    "depthwise.cu": [
        depthwise.macros("x", (3, 3), (2, 2), 8, bfloat16()),
        depthwise.macros("w", (2, 1, 4), (1, 1, 1), 3, np.dtype(float)),
    ],
}
