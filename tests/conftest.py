import contextlib
import gc
import os
import sys
from pathlib import Path

# Test workers share one GPU, and on a CPU compiling takes far longer than running these small programs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
# Mosaic's interpreter blocks one of XLA's threads per warpgroup.
os.environ.setdefault("PJRT_NPROC", "6")

import hypothesis
import jax
import pytest

from tests import gpu_record, support

gc.set_threshold(100_000)  # Tracing makes many short-lived objects.
jax.config.update("jax_num_cpu_devices", 4)  # for the meshes of tests/sharding

ON_GPU = jax.default_backend() == "gpu"
EXHAUSTIVE = frozenset(Path(__file__).with_name("exhaustive.txt").read_text("utf-8").splitlines())

jax.config.update("jax_default_matmul_precision", "highest")
if not ON_GPU:
    jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=8)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu-record", type=Path, default=gpu_record.RECORD, help="where a GPU run writes its record")
    parser.addoption("--lower-for", choices=support.ARCHITECTURES, help="run a Hopper GPU as this architecture")


def pytest_configure(config):
    if architecture := config.getoption("--lower-for"):
        stack = contextlib.ExitStack()
        stack.enter_context(support.lower_for(architecture))
        config.add_cleanup(stack.close)
    elif not hasattr(config, "workerinput"):
        config.pluginmanager.register(gpu_record.Recorder(config.getoption("--gpu-record")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of a file on one worker, where they share compiled programs. A GPU machine has cores to spare."""
    for item in items:
        if not ON_GPU and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
        if not ON_GPU and item.nodeid in EXHAUSTIVE:
            item.add_marker(pytest.mark.exhaustive)
        if not ON_GPU and item.get_closest_marker("many_launches") and "mosaic" in item.name:
            item.add_marker(pytest.mark.exhaustive)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _no_earlier_checkpoints():
    """An export would look for a tokenizer in another test's folder, or on a Hub that is no longer mocked."""
    if companions := sys.modules.get("lax_linear.models.checkpoints.companions"):
        companions._SOURCES.clear()
