"""ReNom's module paths, and the names that each one holds."""

_ACTIVATIONS = {
    "relu": "Relu",
    "relu6": "Relu6",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "hard_sigmoid": "HardSigmoid",
    "hard_tanh": "Hard_Tanh",
    "leaky_relu": "LeakyRelu",
    "elu": "Elu",
    "selu": "Selu",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "swish": "Swish",
    "mish": "Mish",
    "softmax": "Softmax",
    "maxout": "Maxout",
}
_LOSSES = {
    "mean_squared_error": "mse MeanSquaredError",
    "softmax_cross_entropy": "smce SoftmaxCrossEntropy",
    "sigmoid_cross_entropy": "sgce SigmoidCrossEntropy",
    "cross_entropy": "CrossEntropy",
    "clipped_mean_squared_error": "cmse ClippedMeanSquaredError",
    "smoothed_l1": "SmoothedL1",
}
_FUNCTIONS = {
    "parameterized": "Model Sequential Parametrized",
    "dense": "Dense",
    "conv2d": "Conv2d",
    "group_conv2d": "GroupConv2d",
    "convnd": "ConvNd Conv3d",
    "deconv2d": "Deconv2d",
    "deconvnd": "DeconvNd",
    "pool2d": "pool_base MaxPool2d AveragePool2d max_pool2d average_pool2d",
    "poolnd": "MaxPoolNd AveragePoolNd MaxPool3d AveragePool3d max_poolnd average_poolnd",
    "unpool2d": "MaxUnPool2d AverageUnPool2d max_unpool2d",
    "unpoolnd": "MaxUnPoolNd AverageUnPoolNd",
    "roi_pool2d": "RoiPool2d roi_pool2d",
    "batch_normalize": "BatchNormalize BATCH_NORMALIZE_FEATUREMAP BATCH_NORMALIZE_ELEMENTWISE",
    "layer_normalize": "LayerNormalize",
    "group_normalize": "GroupNormalize group_normalize",
    "weight_normalize": "WeightNormalize",
    "l2_norm": "L2Norm l2_norm",
    "lrn": "Lrn",
    "dropout": "Dropout SpatialDropout dropout spatial_dropout",
    "flatten": "Flatten flatten",
    "embedding": "Embedding embedding",
    "lstm": "Lstm ChainedLSTM",
    "peephole_lstm": "PeepholeLstm",
    "gru": "Gru",
}
_CUDA = """
    set_cuda_active has_cuda is_cuda_active use_cuda disable_cuda use_device release_mem_pool
    curand_generator curand_set_seed cuGetDeviceCount cuGetDevice cuSetDevice cuDeviceSynchronize
    cuGetMemInfo cudnn_handler cublas_handler
    ConvolutionDescriptor FilterDescriptor LRNDescriptor PoolingDescriptor
    createConvplutionDescriptor createFilterDescriptor createPoolingDescriptor
    cuBatchNormalizatoinBackward cuBatchNormalizatoinForward cuConvolutionBackward
    cuConvolutionBackwardBias cuConvolutionBackwardData cuConvolutionBackwardFilter
    cuConvolutionForward cuLocalResponseNormalizationBackward cuLocalResponseNormalizationForward
    cuPoolingBackward cuPoolingForward cuSoftmaxBackward cuSoftmaxForward cu_add_bias cuadd
    cucross_entropy curelu_foward cusum
"""

MODULES = {
    "renom": "set_renom_seed precision",
    "renom.core": "Node Variable UnaryOp BinOp to_value Grads GPUValue get_gpu",
    "renom.core.basic_ops": "Node Variable UnaryOp BinOp to_value",
    "renom.core.grads": "Grads",
    "renom.operation": "sum mean amax amin dot concat where reshape sqrt square log exp",
    "renom.optimizer": """
        Optimizer Sgd ClampedSgd Adagrad Rmsprop Adadelta Adam Adamax Node Variable GPUValue get_gpu
    """,
    "renom.cuda": _CUDA,
    "renom.cuda.cuda": _CUDA,
    "renom.cuda.gpuvalue": "GPUValue get_gpu",
    "renom.debug_graph": """
        DEBUG_GRAPH_INIT DEBUG_NODE_STAT DEBUG_NODE_GRAPH SET_MODEL_GRAPH BUILD_MODEL_GRAPH showmark
    """,
    **{f"renom.layers.activation.{f}": f"{f} {names}" for f, names in _ACTIVATIONS.items()},
    **{f"renom.layers.loss.{f}": f"{f} {names}" for f, names in _LOSSES.items()},
    **{f"renom.layers.function.{module}": names for module, names in _FUNCTIONS.items()},
    "renom.layers.function.utils": "tuplize im2col col2im out_size transpose_out_size",
    "renom.utility.initializer": """
        Initializer Constant Gaussian Uniform GlorotNormal GlorotUniform HeNormal HeUniform
        Orthogonal
    """,
    "renom.utility.trainer": "Trainer DEFAULT_EVENTS",
    "renom.utility.gradient_clipping": "GradientClipping",
    "renom.utility.searcher": "Searcher GridSearcher RandomSearcher BayesSearcher",
    "renom.utility.onnx": "export_onnx",
    "renom.utility.reinforcement.replaybuffer": "ReplayBuffer",
    "renom.utility.distributor.distributor": """
        NdarrayDistributor TimeSeriesDistributor GPUDistributor
    """,
}
"""Each module's own names. A package also has those of the modules inside it."""

HOMES = (
    "renomlike.compat.signatures",
    "renomlike.compat.bases",
    "renomlike",
    "renomlike.cuda",
    "renomlike.layers.conv_utils",
    "renomlike.training.events",
    "renomlike.tools.searchers",
)
"""The modules of this library in which a name is looked for, in order."""

_IMAGES = "read the images with Pillow in an object that has __len__ and __getitem__, and give that"
INSTEAD = {
    "renom.utility.image": "use RandomCrop, RandomFlip and RandomShift, or Pillow or scikit-image",
    "renom.utility.distributor": f"{_IMAGES} to NdarrayDistributor",
    "renom.utility.interpolate": "use scipy.interpolate, or pandas' interpolate",
    "renom.utility.completion": "use sklearn.impute",
    "renom.utility.reinforcement": "ReplayBuffer is here; write the agent as a Model",
    "renom.algorithm": "write it as a Model, or start from renomlike.ResNet18",
    "renom.layers.function": "call the layer, such as Conv2d or Lstm, after assigning its params",
    "renom.cuda": "use renomlike.cuda.elementwise, or write the op as a renomlike.Op",
    "renom": "renomlike's manual lists what there is under 'Coming from ReNom'",
}
"""The advice for what is missing in or under a module. The longest path that fits is taken."""
