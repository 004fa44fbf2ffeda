SAMPLES = {
    "axis.cu": [
        "#define T float\n#define V 4\n#define S float\n#define I long long\n",
        "#define T float\n#define V 8\n#define S BFloat16\n#define I BFloat16\n",
        "#define T double\n#define V 1\n#define S double\n#define I unsigned char\n",
    ],
    "scan.cu": [
        "#define T float\n#define V 1\n#define S BFloat16\n#define KIND SUM\n#define OF_RUNS 0\n",
        "#define T double\n#define V 1\n#define S double\n#define KIND RECURRENCE\n"
        "#define OF_RUNS 1\n",
    ],
    "sort.cu": [
        "#define T float\n#define V 17\n#define S BFloat16\n",
        "#define T double\n#define V 9\n#define S double\n",
    ],
    "jacobi.cu": [
        "#define T double\n#define V 1\n#define M 64\n#define N 64\n#define BASIS 64\n"
        "#define TEAM 32\n#define HERMITIAN 1\n#define S float\n#define REAL float\n"
        "#define NUMBER double\n",
        "#define T double\n#define V 1\n#define M 5\n#define N 3\n#define BASIS 5\n"
        "#define TEAM 4\n#define HERMITIAN 0\n#define S Z\n#define REAL double\n#define NUMBER Z\n",
    ],
    "householder.cu": [
        "#define T double\n#define V 1\n#define M 32\n#define N 30\n#define BASIS 32\n"
        "#define TEAM 32\n#define SHARED 1\n#define S float\n#define NUMBER double\n",
        "#define T double\n#define V 1\n#define M 200\n#define N 90\n#define BASIS 90\n"
        "#define TEAM 128\n#define SHARED 0\n#define S Complex<float>\n#define NUMBER Z\n",
    ],
    "solve.cu": [
        "#define T float\n#define V 1\n#define N 4\n#define TEAM 1\n",
        "#define T double\n#define V 1\n#define N 64\n#define TEAM 256\n",
    ],
}
