"""NumPy works on Nodes: each call differentiates, gives plain values, or is a loud error."""

import copy
import io
import operator
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import renomlike as rm
from renomlike.core import dispatch
from renomlike.core.storage import DetachedArray, PlainArray

from ..helpers import assert_close
from ..ops.cases import all_cases

A = np.array([[1.5, 4.25, 2.5], [3.75, 0.5, 5.25]], np.float32)
BINARY = "add sub mul truediv floordiv mod pow divmod".split()
BITS = "and or xor lshift rshift".split()

# Each name of ndarray is in one class below, with the arguments to call it with; None to read it.
DIFFERENTIABLE = {
    **dict.fromkeys("T mT real flat".split()),
    **dict.fromkeys("conj conjugate cumprod cumsum diagonal flatten max mean min prod".split(), ()),
    **dict.fromkeys("ravel round squeeze std sum trace transpose var".split(), ()),
    **dict.fromkeys("__neg__ __pos__ __abs__ __iter__".split(), ()),
    **{f"__{side}{name}__": (2,) for name in BINARY for side in ("", "r")},
    **{f"__i{name}__": (2,) for name in BINARY if name != "divmod"},
    **dict.fromkeys("__matmul__ __imatmul__ dot".split(), (np.eye(3, dtype=np.float32),)),
    "__rmatmul__": (A.T,),
    "__getitem__": (1,),
    "astype": (np.float64,),
    "clip": (1, 4),
    "compress": ([False, True], 0),
    "repeat": (2,),
    "reshape": (3, 2),
    "swapaxes": (0, 1),
    "take": ([4, 0],),
}
PLAIN = {
    **dict.fromkeys("shape dtype ndim size itemsize nbytes device imag data".split()),
    **dict.fromkeys("all any argmax argmin argsort nonzero tolist tobytes".split(), ()),
    **dict.fromkeys("__len__ __str__ __array__ copy __copy__".split(), ()),
    **{f"__{name}__": (2.5,) for name in "eq ne lt le gt ge contains".split()},
    "__deepcopy__": ({},),
    "__format__": ("",),
    "argpartition": (1,),
    "item": (4,),
    "to_device": ("cpu",),
}
OF_ONE_NUMBER = "__bool__ __int__ __float__ __complex__".split()
ERRORS = {
    **dict.fromkeys("view byteswap sort __invert__ __index__".split(), ()),
    **{f"__{side}{name}__": (1,) for name in BITS for side in ("", "r", "i")},
    **dict.fromkeys("fill partition resize __delitem__ choose".split(), (1,)),
    **dict.fromkeys("put __setitem__".split(), (0, 1)),
    "getfield": (np.float32,),
    "setfield": (0, np.float32),
    "setflags": (True,),
    "_set_shape": ((3, 2),),
    "_set_dtype": (np.int32,),
    "__setstate__": (A.__reduce__()[2],),
}
EXPORTS = (
    "__repr__ __reduce__ __reduce_ex__ dump dumps tofile tostring ctypes __array_interface__ "
    "__array_struct__ __dlpack__ __dlpack_device__ searchsorted"
).split()
ABOUT_THE_HOST_MEMORY = "base flags strides __buffer__ __release_buffer__".split()
PROTOCOL = (
    "__array_finalize__ __array_function__ __array_ufunc__ __array_wrap__ __array_namespace__ "
    "__array_priority__ __class_getitem__"
).split()
REMOVED_FROM_NUMPY = "itemset newbyteorder ptp".split()


def tracked(values=A):
    return rm.Variable(values) * 1


def use(x, name, args):
    member = getattr(x, name)
    return member if args is None else member(*args)


def test_every_member_of_ndarray_is_classed():
    classes = [DIFFERENTIABLE, PLAIN, OF_ONE_NUMBER, ERRORS, EXPORTS]
    classes += [ABOUT_THE_HOST_MEMORY, PROTOCOL, REMOVED_FROM_NUMPY, dir(object)]
    assert set(dir(np.ndarray)) - set().union(*classes) == set()


def test_members_that_differentiate(device):
    for name, args in DIFFERENTIABLE.items():
        x = rm.Variable(A)
        result, expected = use(x * 1, name, args), use(A.copy(), name, args)
        several = name in ("__iter__", "__divmod__", "__rdivmod__")
        for part, reference in (
            zip(result, expected, strict=True) if several else [(result, expected)]
        ):
            assert_close(part, reference)
            assert np.sum(part).grad(detach_graph=False).get(x).shape == A.shape, name


def test_members_that_give_plain_values(device):
    for name, args in PLAIN.items():
        result, expected = use(tracked(), name, args), use(A, name, args)
        assert name == "to_device" or not getattr(result, "_tracked", False), name
        np.testing.assert_equal(rm.to_value(result), expected, name)
    for name in OF_ONE_NUMBER:
        assert use(tracked(2.5), name, ()) == use(np.array(2.5), name, ())


def test_members_that_are_errors(device):
    x = tracked()
    for name, args in ERRORS.items():
        with pytest.raises((TypeError, ValueError, AttributeError)):
            use(x, name, args)
    for name in ("shape", "dtype", "strides"):
        with pytest.raises(ValueError, match=f"Node.{name}"):
            setattr(x, name, getattr(x, name))
    assert_close(x, A, 0)


def test_exported_values_are_right(device, tmp_path):
    x = tracked()
    x.tofile(tmp_path / "raw")
    x.dump(tmp_path / "pickle")
    np.save(saved := io.BytesIO(), x)

    class Foreign:
        __array_interface__ = x.__array_interface__

    copies = [
        np.fromfile(tmp_path / "raw", np.float32).reshape(A.shape),
        pickle.loads((tmp_path / "pickle").read_bytes()),
        pickle.loads(x.dumps()),
        pickle.loads(pickle.dumps(x)),
        np.load(io.BytesIO(saved.getvalue())),
        np.asarray(Foreign()),
        np.from_dlpack(x.copy(), device="cpu"),
    ]
    for values in copies:
        assert_close(np.asarray(values), A, 0)
    assert x.ctypes.data == x.__array_interface__["data"][0]
    assert np.sort(x[0]).searchsorted(3) == 2


def test_printing(device):
    loss = np.sum(tracked())
    assert "%f %d" % (loss, loss) == "17.750000 17"  # noqa: UP031
    assert f"{loss:.1f} {loss}" == "17.8 17.75"
    assert (int(loss[None]), f"{loss[None]:.2f}") == (17, "17.75")
    assert round(loss, 1) == 17.8
    assert repr(tracked(A[0])) == "Multiply([1.5 , 4.25, 2.5 ], dtype=float32)"


def test_comparisons_and_testing_see_the_values(device):
    x = tracked()
    assert type(x > 2) is np.ndarray
    assert np.allclose(x, A) and np.array_equal(A, x) and not np.isnan(x).any()
    assert not np.allclose(x, x + 1, equal_nan=True)
    for check in (
        np.testing.assert_allclose,
        np.testing.assert_array_equal,
        np.testing.assert_equal,
    ):
        check(x, A)
        with pytest.raises(AssertionError):
            check(x, x + 1)


UNSUPPORTED = {
    "np.linalg.qr with": lambda x: np.linalg.qr(x, "raw")[1],
    "np.pad with mode=": lambda x: np.pad(x, 1, mode=lambda *arguments: None),
    "np.nextafter": lambda x: np.nextafter(x, 9),
    "np.nextafter.reduce": np.nextafter.reduce,
    "np.exp with .*out=": lambda x: np.exp(x, out=np.zeros(x.shape)),
    "np.sum with out=": lambda x: np.sum(x, out=np.zeros(())),
    "np.add with .*where=": lambda x: np.add(x, 1, where=A > 2, out=np.zeros(x.shape)),
    "np.add": lambda x: operator.iadd(np.ones(x.shape), x),
    "Node.view": lambda x: x.view(np.ndarray),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_calls_raise_on_history_and_compute_without(name, device, monkeypatch):
    monkeypatch.setattr(dispatch, "in_place", None)  # Other tests install `compat`.
    call = UNSUPPORTED[name]
    with pytest.raises(TypeError, match=rf"{name}.*as_ndarray\(\)"):
        call(tracked())
    np.testing.assert_allclose(call(rm.Node(A) * 1), call(A), 1e-6, equal_nan=False)
    with rm.no_grad():
        np.testing.assert_allclose(call(rm.Variable(A)), call(A), 1e-6, equal_nan=False)


def test_masked_operands_need_a_node_without_history(device):
    masked = np.ma.masked_less(A, 2)
    np.testing.assert_array_equal(rm.Node(A) * masked, A * masked)
    with pytest.raises(TypeError, match="masked"):
        tracked() * masked
    assert (rm.Node(A) * masked).mask.tolist() == masked.mask.tolist()


def test_nothing_writes_into_a_node(device):
    x = rm.Node(A)
    for write in (lambda: np.exp(A, out=x), lambda: np.copyto(x, 0), lambda: np.add.at(x, 0, 1)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert_close(x, A, 0)


def test_numpys_keywords(device):
    x = rm.Variable(A)
    results = [
        np.sum(a=x, axis=None, dtype=np.float64, out=None),
        np.multiply(x, 1, dtype=np.float64, where=True, casting="unsafe"),
        np.sum(x, 0, np.float64, None, True),
        np.concatenate([x], axis=1, dtype=np.float64),
        x.cumsum(axis=0, dtype=np.float64)[-1],
    ]
    for result in results:
        assert result.dtype == np.float64
        assert_close(np.sum(result).grad().get(x), np.ones(A.shape))
    assert np.sum(x, dtype=int) == np.sum(A, dtype=int)
    assert type(np.full_like(x, 2) + 1) is type(np.zeros_like(x) + 1) is np.ndarray


def test_bad_axes_and_orders_are_named():
    for axis in (1.0, True, (0, "1")):
        with pytest.raises(TypeError, match="sum: axis is"):
            rm.sum(A, axis)
    assert rm.sum(A, np.array(1)).shape == rm.sum(A, [np.int8(-1)]).shape == (2,)
    with pytest.raises(ValueError, match="order is 'Z'"):
        tracked().ravel("Z")
    assert_close(tracked().ravel("f"), A.ravel("f"), 0)


def test_lists_of_nodes_beside_a_node_keep_their_history(device):
    x, w = rm.Variable([1.0, 2.0]), rm.Node([3.0, 5.0])
    for function in (np.outer, np.inner, np.kron, np.append, lambda *parts: np.vstack(parts)):
        expected = np.sum(function(x, w)).grad().get(x)
        assert_close(np.sum(function([x[0], x[1]], w)).grad().get(x), expected)


def test_calls_that_bypass_numpys_hooks_give_the_values_or_nan(device):
    x, target = tracked(), np.zeros(A.shape)
    target[:] = x
    results = [np.asarray(x), np.array([x, x])[0], np.sum([x], 0), np.eye(2).dot(x), target]
    for result in [*results, np.full(A.shape, x)]:
        assert not isinstance(result, rm.Node)
        np.testing.assert_array_equal(result, A if device == "cpu" else np.nan)


def test_what_numpy_derives_behind_our_back_is_marked():
    assert type(np.array(rm.Node(A), subok=True)) is PlainArray
    stray = np.exp(np.array(tracked(), subok=True)[0])
    assert type(stray) is DetachedArray
    for call in (operator.mul, np.outer, np.append, lambda w, s: rm.index_add(w, ..., s)):
        with pytest.raises(TypeError, match="drops history"):
            call(rm.Variable(A[0]), stray)
    assert type(copy.copy(tracked())) is rm.Node


def test_every_function_in_the_table_has_a_row(monkeypatch, float64):
    # SciPy's ufuncs enter the table as they are used, and have a test of their own.
    unused = {f for f in dispatch.DIFFERENTIABLE if f not in vars(scipy.special._ufuncs).values()}
    assert len(unused) > 120

    def spy(function, ours):
        return lambda *args, **kwargs: unused.discard(function) or ours(*args, **kwargs)

    for function, ours in dispatch.DIFFERENTIABLE.items():
        monkeypatch.setitem(dispatch.DIFFERENTIABLE, function, spy(function, ours))
    for case in all_cases():
        for arrays in case.inputs():
            case.op(*map(rm.Variable, arrays))
    assert unused <= {vars(np).get("trapz")}  # Older NumPys' other name for trapezoid.


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="the page lists functions of NumPy 2.2")
def test_the_documented_list_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "docs" / "list_numpy_functions.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["current_page"]()


def test_vecdot_keeps_its_axis():
    x = np.arange(6.0).reshape(2, 3)
    options = {"axis": 0, "keepdims": True}
    assert_close(np.vecdot(rm.Variable(x), x, **options), np.vecdot(x, x, **options))
