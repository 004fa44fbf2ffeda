"""Our own GPU code for convolution: cuDNN's stand-in, and its rival where cuDNN is slow."""
