from ..layers.attention import MultiHeadAttention
from ..ops.attention import attention
