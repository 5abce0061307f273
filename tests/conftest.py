import jax
import pytest
from hypothesis import settings

# The tests are small and many, so they spend their time compiling.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def x64():
    """For tests below the public interface. The others show that users need no such setting."""
    with jax.enable_x64(True):
        yield
