import importlib.util
import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share a GPU.
os.environ["KERAS_BACKEND"] = "tensorflow" if importlib.util.find_spec("tensorflow") else "jax"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
