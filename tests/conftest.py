"""Tests run on four virtual CPU devices, with tiny random models, and without a network."""

import gc
import os
import tempfile

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ.get("TEST_DEVICES", "4")
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Tiny programs take longer to compile than to run. Workers and child processes inherit this cache.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxrl-llm-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # lowering is then quicker

import hypothesis
import pytest

from tests import tiny

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """With the same tokenizer."""
    return tiny.write_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def config(model_folder, tmp_path):
    return tiny.config(model_folder, tmp_path / "run")


def pytest_collection_finish():
    """Tracing makes garbage fast, and each full collection would walk all the imported libraries."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
