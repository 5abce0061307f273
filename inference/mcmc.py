"""The loop that runs a sampler: the chains of a NumPyro kernel side by side, in blocks, until they agree."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.base import TRUSTED, Convergence
from multistudy.inference.compiling import compiled
from multistudy.inference.options import Options

BLOCK = 25  # sweeps between two returns to Python
THINNING_BYTES = 2**29  # of draws, past which a run of no stated length is thinned
MOST_BYTES = 2**32  # of a run with a stated length
MONITORED = 2000  # about how many quantities decide when a run stops
FEWEST_DRAWS, MOST_DRAWS = 50, 2000  # kept from each chain of a run of no stated length


class StoppingRule(NamedTuple):
    """A run's default length: from `fewest` sweeps, until convergence meets the `target` or `most` are done."""

    warmup: int
    fewest: int
    most: int
    target: Convergence = TRUSTED


class Run(NamedTuple):
    """The outcome of sampling."""

    draws: Any  # NumPy arrays, (chain, draw, …)
    sweeps: int  # in each chain, after the warm-up
    convergence: Convergence


def diagnose(draws: np.ndarray) -> Convergence:
    """The convergence of `draws` (chain, draw, quantity). Constant quantities say nothing.

    This is the plain split R-hat, which is quick enough to stop by. Summaries print ArviZ's.
    """
    draws = draws[..., draws.min((0, 1)) != draws.max((0, 1))]
    if not draws.size:
        return Convergence(1.0, draws.shape[0] * draws.shape[1])
    with np.errstate(divide="ignore"):
        r_hat = split_gelman_rubin(draws).max()
    some = draws[..., :: 1 + draws.shape[2] // 256]
    return Convergence(float(r_hat), float(np.median(effective_sample_size(some))))


def size_of(arrays: Any) -> int:
    """The bytes in a pytree of arrays."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


def draws_to_keep(bytes_per_draw: int) -> int:
    """How many draws to keep from each chain, if one from every chain takes `bytes_per_draw`."""
    return int(np.clip(THINNING_BYTES // bytes_per_draw, FEWEST_DRAWS, MOST_DRAWS))


def run_chains(
    kernel: MCMCKernel,
    arguments: Any,
    options: Options,
    rule: StoppingRule,
    monitor: Callable[[Any], np.ndarray],
    diagnose: Callable[[np.ndarray], Convergence] = diagnose,
    starts: Sequence[Any] | None = None,
    extra_bytes: int = 0,
) -> Run:
    """Sample from a kernel until its chains agree, or for `options.draws` sweeps.

    Chains run in threads, which needs no device settings. The draws don't depend on the number of cores.

    Parameters
    ----------
    kernel
        A hashable NumPyro kernel. Its `default_fields` are kept.
    arguments
        The kernel's `model_args`.
    options
        The seed, and the numbers of chains, draws and warm-up sweeps.
    rule
        The run's length, where `options` leave it open.
    monitor
        Takes a block of one chain's draws to the quantities (draw, …) that decide convergence.
    diagnose
        Takes those quantities (chain, draw, …) to their convergence.
    starts
        Each chain's `init_params`.
    extra_bytes
        What will later be added to each draw, such as its rows' likelihoods.
    """
    warmup = rule.warmup if options.warmup is None else options.warmup
    arguments = jax.device_put(arguments)
    keys = np.random.SeedSequence(options.seed).generate_state(2 * options.chains).reshape(-1, 2)
    starts = starts or [None] * options.chains
    states = [_initialise(kernel, warmup, key, start, arguments) for key, start in zip(keys, starts, strict=True)]

    bytes_per_draw = options.chains * (size_of(attrgetter(*kernel.default_fields)(states[0])) + extra_bytes)
    _require_memory(options, bytes_per_draw)
    kept = _Thinned(options.draws or draws_to_keep(bytes_per_draw))
    monitored = _Thinned(options.draws or MOST_DRAWS)

    with ThreadPoolExecutor(min(options.chains, os.cpu_count() or 1)) as threads:

        def advance_one(state: Any) -> tuple[Any, Any]:
            with jax.enable_x64(True):  # threads don't inherit it
                state, draws = _sample_block(kernel, state, arguments)
                return state, jax.tree.map(np.asarray, draws)

        def advance(stage: str) -> list[Any]:
            options.progress(f"{options.chains} chains: {stage}")
            states[:], blocks = zip(*threads.map(advance_one, states), strict=True)
            return list(blocks)

        for blocks_left in range(math.ceil(warmup / BLOCK), 0, -1):
            advance(f"warm-up, {blocks_left * BLOCK:,} steps to go")

        sweeps = 0
        next_check = options.draws or rule.fewest
        last = options.draws or rule.most
        while True:
            while sweeps < next_check:
                blocks = advance(f"step {sweeps:,} of {next_check:,}")
                length = min(BLOCK, last - sweeps)
                kept.add(blocks, length)
                monitored.add([monitor(block) for block in blocks], length)
                sweeps += BLOCK
            convergence = diagnose(monitored.stacked())
            # R-hat's excess falls like 1 / sweeps. If that would leave it far too high, more are a waste.
            hopeless = (convergence.r_hat - 1) * sweeps / last > 2 * (TRUSTED.r_hat - 1)
            if sweeps >= last or convergence.meets(rule.target) or hopeless:
                return Run(kept.stacked(), min(sweeps, last), convergence)
            next_check = min(sweeps * 3 // 2, last)


def _require_memory(options: Options, bytes_per_draw: int) -> None:
    if options.draws and options.draws * bytes_per_draw > MOST_BYTES:
        raise ValueError(
            f"{options.chains} chains of {options.draws:,} draws would need "
            f"{options.draws * bytes_per_draw / 1e9:,.1f} GB. Ask for at most {MOST_BYTES // bytes_per_draw:,}, "
            "or leave `draws` out, so that they are thinned."
        )


@compiled("kernel", "warmup")
def _initialise(kernel: MCMCKernel, warmup: int, key: np.ndarray, start: Any, arguments: Any) -> Any:
    return kernel.init(jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32"), warmup, start, arguments, {})


@compiled("kernel")
def _sample_block(kernel: MCMCKernel, state: Any, arguments: Any) -> tuple[Any, Any]:
    def sweep(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, arguments, {})
        return state, attrgetter(*kernel.default_fields)(state)

    return jax.lax.scan(sweep, state, length=BLOCK)


class _Thinned:
    """Evenly spaced draws of every chain. Whenever there are `most` of them, every other one is dropped."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.seen = 0
        self.spacing = 1
        self.draws: list[list[Any]] = []  # for each draw, each chain's

    def add(self, blocks: list[Any], length: int) -> None:
        """Offer the first `length` draws of each chain's block."""
        for i in range(length):
            if self.seen % self.spacing == 0 and len(self.draws) == self.most:
                self.draws = self.draws[::2]
                self.spacing *= 2
            if self.seen % self.spacing == 0:
                self.draws.append(jax.tree.map(lambda leaf, i=i: leaf[i].copy(), blocks))
            self.seen += 1

    def stacked(self) -> Any:
        """The draws that were kept, as arrays (chain, draw, …)."""
        shape = len(self.draws[0]), len(self.draws)
        by_chain = (draw for chain in zip(*self.draws, strict=True) for draw in chain)
        return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(*shape, *leaves[0].shape), *by_chain)
