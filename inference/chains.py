"""Running the chains of a NumPyro kernel side by side, in blocks, so that a run can be watched and extended."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer.mcmc import MCMCKernel

from multistudy.inference.options import Options

BLOCK = 25  # sweeps between two returns to Python
ROOM = 2**29  # bytes of draws, past which a run of no stated length is thinned
MOST_BYTES = 2**32  # of a run with a stated length
WATCHED = 2000  # about how many quantities judge a run
FEWEST, MOST = 50, 2000  # draws kept from each chain of a run of no stated length


class Mixing(NamedTuple):
    """The worst split R-hat of some quantities, and their median effective sample size."""

    r_hat: float
    effective: float

    @classmethod
    def of(cls, draws: np.ndarray) -> "Mixing":
        """For `draws` (chain, draw, quantity). Constants say nothing."""
        draws = draws[..., draws.min((0, 1)) != draws.max((0, 1))]
        if not draws.size:
            return cls(1.0, draws.shape[0] * draws.shape[1])
        with np.errstate(divide="ignore"):
            r_hat = split_gelman_rubin(draws).max()
        return cls(float(r_hat), float(np.median(effective_sample_size(draws[..., :: 1 + draws.shape[2] // 256]))))

    def meets(self, bar: "Mixing") -> bool:
        return self.r_hat < bar.r_hat and self.effective >= bar.effective


TRUSTED = Mixing(r_hat=1.05, effective=100)  # to call a run converged


class Plan(NamedTuple):
    """The default length of a run: from `first` sweeps, until the mixing is `enough` or `most` are done."""

    warmup: int
    first: int
    most: int
    enough: Mixing = TRUSTED


class Run(NamedTuple):
    draws: Any  # NumPy arrays, (chain, draw, …)
    sweeps: int  # in each chain, after the warm-up
    mixing: Mixing


@partial(jax.jit, static_argnames=("kernel", "warmup"))
def _start(kernel: MCMCKernel, warmup: int, key: jax.Array, start: Any, arguments: Any) -> Any:
    return kernel.init(jax.random.wrap_key_data(key, impl="threefry2x32"), warmup, start, arguments, {})


@partial(jax.jit, static_argnames="kernel")
def _block(kernel: MCMCKernel, state: Any, arguments: Any) -> tuple[Any, Any]:
    def advance(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, arguments, {})
        return state, attrgetter(*kernel.default_fields)(state)

    return jax.lax.scan(advance, state, length=BLOCK)


def pooled(draws: Any) -> Any:
    """`draws` (chain, draw, …) with those two axes as one."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:]), draws)


def size_of(draw: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(draw))


def room(each: int) -> int:
    """How many draws to keep from each chain, if one from every chain takes `each` bytes."""
    return int(np.clip(ROOM // each, FEWEST, MOST))


class _Kept:
    """Evenly spaced draws of every chain, and at most `most` of them."""

    def __init__(self, most: int) -> None:
        self.most, self.seen, self.thinning = most, 0, 1
        self.draws: list[list[Any]] = []  # for each draw, each chain's

    def add(self, blocks: list[Any], length: int) -> None:
        for i in range(length):
            if self.seen % self.thinning == 0 and len(self.draws) == self.most:
                self.draws, self.thinning = self.draws[::2], 2 * self.thinning
            if self.seen % self.thinning == 0:
                self.draws.append(jax.tree.map(lambda leaf, i=i: leaf[i].copy(), blocks))
            self.seen += 1

    def stacked(self) -> Any:
        shape = len(self.draws[0]), len(self.draws)
        flat = (draw for chain in zip(*self.draws, strict=True) for draw in chain)
        return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(*shape, *leaves[0].shape), *flat)


def run_chains(
    kernel: MCMCKernel,
    arguments: Any,
    options: Options,
    plan: Plan,
    watch: Callable[[Any], np.ndarray],
    judge: Callable[[np.ndarray], Mixing] = Mixing.of,
    starts: Sequence[Any] | None = None,
    later: int = 0,
) -> Run:
    """Sample from a hashable kernel, and `judge` the run by what `watch` takes from each block of draws.

    `starts` are each chain's `init_params`. `later` is how many bytes will be added to each draw, for its rows.
    Chains run in threads, which needs no device settings, and the draws don't depend on how many cores there are.
    """
    warmup, chains, stated = plan.warmup if options.warmup is None else options.warmup, options.chains, options.draws
    arguments, keys = jax.device_put(arguments), np.random.SeedSequence(options.seed).generate_state(2 * chains)
    beginnings = zip(keys.reshape(chains, 2), starts or [None] * chains, strict=True)
    states = [_start(kernel, warmup, key, start, arguments) for key, start in beginnings]
    each = chains * (size_of(attrgetter(*kernel.default_fields)(states[0])) + later)
    if stated and stated * each > MOST_BYTES:
        raise ValueError(
            f"{chains} chains of {stated:,} draws would need {stated * each / 1e9:,.1f} GB. Ask for at most "
            f"{MOST_BYTES // each:,}, or leave `draws` out, so that they are thinned."
        )

    def advance(state: Any) -> tuple[Any, Any]:
        with jax.enable_x64(True):  # threads don't inherit it
            state, draws = _block(kernel, state, arguments)
            return state, jax.tree.map(np.asarray, draws)

    kept, watched, last = _Kept(stated or room(each)), _Kept(stated or MOST), stated or plan.most
    sweeps, target = -BLOCK * -(-warmup // BLOCK), stated or plan.first
    with ThreadPoolExecutor(min(chains, os.cpu_count() or 1)) as pool:
        while True:
            while sweeps < target:
                stage = f"warm-up, {-sweeps:,} steps to go" if sweeps < 0 else f"step {sweeps:,} of {target:,}"
                options.progress(f"{chains} chains: {stage}")
                states, blocks = map(list, zip(*pool.map(advance, states), strict=True))
                if sweeps >= 0:
                    kept.add(blocks, min(BLOCK, last - sweeps))
                    watched.add([watch(block) for block in blocks], min(BLOCK, last - sweeps))
                sweeps += BLOCK
            mixing = judge(watched.stacked())
            # R-hat's excess falls like 1 / sweeps. If that would leave it far too high, more are a waste.
            hopeless = (mixing.r_hat - 1) * sweeps / last > 2 * (TRUSTED.r_hat - 1)
            if sweeps >= last or mixing.meets(plan.enough) or hopeless:
                return Run(kept.stacked(), min(sweeps, last), mixing)
            target = min(sweeps * 3 // 2, last)
