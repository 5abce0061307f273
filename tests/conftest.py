from pathlib import Path

import jax
import pandas as pd
import pytest
from hypothesis import settings

# The tests are small and many, so they spend their time compiling.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    """The tests compile code of their own, which the library's bound doesn't count. Linux allows 65,530 memory maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture
def write_h5ad():
    """AnnData's releases for Python 3.11 can write text only as objects."""
    import anndata

    def write(path, x, obs, variables, **others):
        with pd.option_context("future.infer_string", False):
            obs = obs.astype(dict.fromkeys(obs.select_dtypes(exclude="number"), object)).set_axis(
                obs.index.astype(object)
            )
            anndata.AnnData(x, obs, pd.DataFrame(index=pd.Index(list(variables), object)), **others).write_h5ad(path)

    return write


@pytest.fixture
def x64():
    """For tests below the public interface. The others show that users need no such setting."""
    with jax.enable_x64(True):
        yield
