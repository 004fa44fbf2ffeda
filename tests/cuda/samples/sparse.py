SAMPLES = {
    "sparse.cu": [
        "#define T float\n#define V 4\n#define Id int\n",
        "#define T double\n#define V 1\n#define Id long long\n",
    ]
}
