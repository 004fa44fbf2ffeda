import contextlib

import pytest

import renomlike as rm


@pytest.fixture(params=["default", "strict"])
def loud(request):
    """``with loud(pattern):`` expects a warning at the test's line, or an error under `strict`."""

    @contextlib.contextmanager
    def expect(pattern):
        if request.param == "strict":
            with pytest.raises(rm.GradientWarning, match=pattern), rm.strict():
                yield
        else:
            with pytest.warns(rm.GradientWarning, match=pattern) as seen:
                yield
            assert seen[0].filename == request.module.__file__

    return expect
