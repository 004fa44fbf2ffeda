SAMPLES = {
    "delay.cu": ["#define T float\n#define V 1\n"],
    "elementwise.cu": [""],
    "sums.cu": ["#define S float\n", "#define S Half\n"],
}
