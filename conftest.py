"""Set-up shared by the tests and the docstring examples."""

import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import renomlike as rm

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
# pytest --hypothesis-profile=long --hypothesis-seed=N
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=2000
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not rm.has_cuda():
        if os.environ.get("RENOMLIKE_REQUIRE_GPU") == "1":
            pytest.fail("RENOMLIKE_REQUIRE_GPU=1, but there is no usable GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _own_timings(tmp_path_factory):
    os.environ["RENOMLIKE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _fresh_state(doctest_namespace):
    """Each test starts seeded, on the CPU, with the default settings."""
    doctest_namespace.update(np=np, rm=rm)
    np.random.seed(0)
    with rm.config.using(**rm.config.get()), rm.cuda.use_cuda(False):
        yield


@pytest.fixture
def gpu(_fresh_state):
    """Runs the test on the GPU, without TF32 or timing. The test must carry the `gpu` mark."""
    rm.config.set(tf32=False, autotune=False)
    rm.set_cuda_active(True)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, _fresh_state):
    """Runs the test once on each device."""
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def float64(_fresh_state):
    rm.config.set(precision=np.float64)


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise KeyboardInterrupt. A shell's background jobs start with it ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
