SAMPLES = {"ctc.cu": ["#define T double\n#define V 1\n"]}
