SAMPLES = {"ctc.cu": ["#define T double\n"]}
