"""Arguments that are given in the order of PyTorch's layers."""

import numpy as np
import pytest

import renomlike as rm


@pytest.mark.parametrize("kind", [rm.LayerNorm, rm.RMSNorm, rm.PRelu])
def test_a_size_is_not_silently_taken_for_a_setting(kind, recwarn):
    kind(), kind(0), kind(1), kind(64.0)
    assert not recwarn
    with pytest.warns(UserWarning, match=rf"64, which looks like a size.*{kind.__name__}\(\)"):
        kind(64)


def test_groups_in_the_place_of_the_input_size():
    with pytest.raises(ValueError, match=r"samples of \(4,\).*group="):
        rm.GroupNormalize(4)(np.ones((2, 8, 3, 3)))
