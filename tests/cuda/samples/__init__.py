"""Sample macros with which each kernel file is compiled. Each module lists its `SAMPLES`."""
