from ..layers.conv import Conv1d, Conv2d, Conv3d, ConvNd, Deconv2d, DeconvNd, GroupConv2d
from ..ops.conv import conv, deconv
from ..storage.fashion import fashion_mnist
