from ..ops.elementwise import exp, log, sqrt, square, tanh
from ..ops.extremes import amax, amin
from ..ops.index import index_add, index_set
