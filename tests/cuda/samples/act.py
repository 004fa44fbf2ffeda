IDS = [f"#define ID {name}\n" for name in ("long long", "float", "BFloat16")]

SAMPLES = {
    "softmax.cu": [
        "#define APART 0\n#define MODE SOFTMAX\n#define S float\n",
        "#define APART 1\n#define MODE LOG_SOFTMAX\n#define S BFloat16\n#define BACKWARD 1\n",
    ],
    "cross_entropy.cu": ["#define APART 0\n" + ids for ids in IDS[::2]],
    "random.cu": [f"#define T {name}\n#define V 4\n" for name in ("float", "double")],
}
