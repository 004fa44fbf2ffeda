from ..ops.elementwise import exp, log, sqrt, square, tanh
from ..ops.extremes import amax, amin
