def rows(across, down, centre, more=""):
    return (
        f"#define ACROSS {across}\n#define DOWN {down}\n#define CHUNKS 2\n#define CENTRE {centre}\n"
        f"#define S BFloat16\n#define TEAM 16\n#define Gain Half\n#define Bias T\n{more}"
    )


BACKWARD = "#define BACKWARD 1\n"
SAMPLES = {
    "batch_norm.cu": ["", BACKWARD],
    "group_norm.cu": [
        "#define APART 1\n",
        "#define APART 0\n" + BACKWARD,
        "#define T float\n#define V 1\n",
        "#define T double\n#define V 1\n" + BACKWARD,
    ],
    "layer_norm.cu": [
        rows(32, 8, 1),
        rows(128, 2, 0),
        rows(32, 8, 1, BACKWARD),
        rows(128, 2, 0, BACKWARD),
    ],
}
