"""Running the chains of a NumPyro kernel side by side, in blocks, so that a run can be watched and extended."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

BLOCK = 25  # sweeps between two returns to Python


class Sampling(NamedTuple):
    """What to ask of a sampler. None leaves a length to it."""

    seed: int
    chains: int
    draws: int | None
    warmup: int | None
    report: Callable[[str], None]


@partial(jax.jit, static_argnames="kernel")
def _start(kernel: MCMCKernel, seed: int, chain: int, arguments: Any) -> Any:
    return kernel.init(jax.random.fold_in(jax.random.key(seed), chain), 0, None, arguments, {})


@partial(jax.jit, static_argnames="kernel")
def _block(kernel: MCMCKernel, state: Any, arguments: Any) -> tuple[Any, Any]:
    def advance(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, arguments, {})
        return state, getattr(state, kernel.sample_field)

    return jax.lax.scan(advance, state, length=BLOCK)


class Chains:
    """Chains of a hashable kernel that needs no adaptation.

    They run in threads, which needs no device settings. The draws don't depend on how many cores there are.
    """

    def __init__(self, kernel: MCMCKernel, arguments: Any, chains: int, seed: int) -> None:
        self.kernel, self.arguments = kernel, jax.device_put(arguments)
        self.states = [_start(kernel, seed, chain, self.arguments) for chain in range(chains)]

    def _advance(self, state: Any) -> tuple[Any, Any]:
        with jax.enable_x64(True):
            state, draws = _block(self.kernel, state, self.arguments)
            return state, jax.tree.map(np.asarray, draws)

    def advance(self) -> Any:
        """The next block of draws, (chain, draw, …)."""
        with ThreadPoolExecutor(min(len(self.states), os.cpu_count() or 1)) as pool:
            self.states, draws = map(list, zip(*pool.map(self._advance, self.states), strict=True))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *draws)
