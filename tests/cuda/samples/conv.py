WINDOW = """
#define COUNT unsigned
#define RANK 2
#define SIZE 224, 224
#define KERNEL 2, 2
#define STRIDE 2, 2
#define PADDING 3, 3
#define DILATION 1, 1
#define PLACES 115, 115
#define TAPS 4
#define GROUPS 1
#define CHANNELS 8
#define WIDTH 32
#define S BFloat16
"""
SAMPLES = {
    "unfold.cu": [WINDOW + "#define RUN 8\n#define STEPS 401408, 1, 1792, 8\n#define COLUMNS 8\n"],
    "conv_direct.cu": [
        WINDOW + "#define OUT 64\n#define STEPS 401408, 1, 1792, 8\n#define THREADS 128\n"
    ],
    "fold.cu": ["#define T float\n#define V 8" + WINDOW],
}
