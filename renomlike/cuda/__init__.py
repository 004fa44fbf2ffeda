"""The GPU: switching it on, device arrays and NVIDIA's libraries, which load on first use."""

from .cublas import cublas_handler
from .cudnn import cudnn_handler
from .elementwise import elementwise
from .gpuvalue import GPUValue, get_gpu
from .random import curand_generator, curand_set_seed
from .switch import (
    cuDeviceSynchronize,
    cuGetDevice,
    cuGetDeviceCount,
    cuGetMemInfo,
    cuSetDevice,
    device_name,
    disable_cuda,
    has_cuda,
    is_cuda_active,
    release_mem_pool,
    set_cuda_active,
    use_cuda,
    use_device,
)

__all__ = [
    "GPUValue",
    "cuDeviceSynchronize",
    "cuGetDevice",
    "cuGetDeviceCount",
    "cuGetMemInfo",
    "cuSetDevice",
    "cublas_handler",
    "cudnn_handler",
    "curand_generator",
    "curand_set_seed",
    "device_name",
    "disable_cuda",
    "elementwise",
    "get_gpu",
    "has_cuda",
    "is_cuda_active",
    "release_mem_pool",
    "set_cuda_active",
    "use_cuda",
    "use_device",
]
