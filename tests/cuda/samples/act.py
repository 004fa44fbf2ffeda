IDS = [f"#define ID {name}\n" for name in ("long long", "float", "BFloat16")]
GATHER = "#define T float\n#define V 4\n#define S float\n#define INDEX unsigned\n"

SAMPLES = {
    "softmax.cu": IDS,
    "scatter.cu": IDS,
    "gather.cu": [GATHER + ids for ids in IDS],
    "random.cu": [f"#define T {name}\n#define V 4\n" for name in ("float", "double")],
}
