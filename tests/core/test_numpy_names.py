"""Each name that NumPy dispatches differentiates, gives plain values, or is refused by name.

Those that differentiate have their rows in the op table.
"""

import io

import numpy as np
import pytest
from numpy.testing import overrides

import renomlike as rm
from renomlike.core.dispatch import DIFFERENTIABLE

VALUES = np.array([[1.5, 0.0], [-2.0, 4.0]], np.float32)


def calling(names, *more, module=np):
    return {getattr(module, name): more for name in names.split()}


# By function, the arguments after the array.
PLAIN = (
    calling(
        "all any argmax argmin argsort argwhere array2string array_str common_type count_nonzero "
        "diag_indices_from flatnonzero histogram histogram_bin_edges histogramdd iscomplex "
        "iscomplexobj isfinite isinf isnan isneginf isposinf isreal isrealobj lexsort logical_not "
        "min_scalar_type nanargmax nanargmin ndim nonzero ones_like result_type shape signbit size "
        "spacing tril_indices_from triu_indices_from zeros_like"
    )
    | calling(
        "allclose argpartition array_equal array_equiv equal greater greater_equal isclose isin "
        "less less_equal logical_and logical_or logical_xor may_share_memory not_equal "
        "shares_memory",
        1,
    )
    | calling("digitize", [0, 2])
    | calling("can_cast", float)
    | calling("matrix_rank", module=np.linalg)
)
OTHER_PLAIN = {
    np.array_repr: lambda x: np.array_repr(x).count("."),
    np.einsum_path: lambda x: np.einsum_path("ij,jk", x, x),
    np.empty_like: lambda x: np.empty_like(x).shape,
    np.histogram2d: lambda x: np.histogram2d(*x),
    np.ix_: lambda x: np.ix_(x[0] > 0),
    np.searchsorted: lambda x: np.searchsorted([0, 2], x),
    np.save: lambda x: np.save(io.BytesIO(), x),
    np.savetxt: lambda x: np.savetxt(io.BytesIO(), x),
    np.savez: lambda x: np.savez(io.BytesIO(), x),
    np.savez_compressed: lambda x: np.savez_compressed(io.BytesIO(), x),
}
REFUSED = {
    np.nextafter: lambda x: np.nextafter(x, 1),
    np.copyto: lambda x: np.copyto(np.ones((2, 2)), x),
    np.fill_diagonal: lambda x: np.fill_diagonal(x, 1),
    np.place: lambda x: np.place(np.ones(2), [1, 0], x),
    np.put: lambda x: np.put(np.ones(2), [1], x),
    np.put_along_axis: lambda x: np.put_along_axis(np.ones(2), np.arange(2), x[0], 0),
    np.putmask: lambda x: np.putmask(np.ones(2), [1, 0], x),
}
TAKE_NO_FLOATS = calling(
    "bitwise_and bitwise_count bitwise_or bitwise_xor busday_count busday_offset gcd "
    "datetime_as_string invert is_busday isnat lcm left_shift packbits ravel_multi_index "
    "right_shift unpackbits unravel_index"
)
ONLY_THROUGH_LIKE = calling(
    "arange array asanyarray asarray ascontiguousarray asfortranarray empty eye frombuffer "
    "fromfile fromfunction fromiter fromstring full genfromtxt identity loadtxt ones require tri "
    "zeros"
)


def test_every_name_is_classed():
    known = {*DIFFERENTIABLE, *PLAIN, *OTHER_PLAIN, *REFUSED, *TAKE_NO_FLOATS, *ONLY_THROUGH_LIKE}
    dispatched = {
        *overrides.get_overridable_numpy_array_functions(),
        *overrides.get_overridable_numpy_ufuncs(),
    }
    public = {
        getattr(module, name)
        for module in (np, np.linalg, np.fft, np.emath)
        for name in module.__all__
        if name in vars(module) and callable(getattr(module, name))
    }
    unclassed = {function.__name__ for function in public & dispatched - known}
    assert unclassed <= {"in1d"}  # Older NumPys' deprecated form of isin.


def test_plain_values(device):
    x = rm.Variable(VALUES) * 1
    for function, more in PLAIN.items():
        np.testing.assert_equal(function(x, *more), function(VALUES, *more), function.__name__)
    for function, call in OTHER_PLAIN.items():
        np.testing.assert_equal(call(x), call(VALUES), function.__name__)


def test_refusals_name_the_function(device):
    x = rm.Variable(VALUES) * 1
    for function, call in REFUSED.items():
        with pytest.raises((TypeError, ValueError), match=rf"np\.{function.__name__}\b"):
            call(x)
    with pytest.raises(TypeError, match=r"np\.array cannot be differentiated"):
        np.array(x, like=x)
