"""How the library runs JAX: in a float64 scope, and with a bound on the compiled code that it keeps."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from inspect import signature
from threading import Lock
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

# A fit uses about ten compiled functions. They average under 500 memory maps each, and Linux allows a process 65,530.
MOST_COMPILED = 80


@cache
def _first_process() -> int:
    """The process in which the library first ran JAX. A forked child inherits the answer."""
    return os.getpid()


@contextmanager
def float64() -> Iterator[None]:
    """The scope in which all results are computed. It leaves JAX's global settings alone."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked after a fit, and JAX would hang in it. Start workers afresh, as with "
            "multiprocessing.get_context('spawn').Pool() or joblib."
        )
    if isinstance(jax.device_put(0), jax.core.Tracer):
        raise RuntimeError(
            "Fits can't run inside jax.jit or a JAX loop, as they make decisions in Python. "
            "Call them outside: they compile their own steps."
        )
    with jax.enable_x64(True):
        yield


@lru_cache(MOST_COMPILED)
def _specialised(
    function: Callable[..., T], constants: tuple[tuple[str, Any], ...], _shapes: Any
) -> Callable[[dict[str, Any]], T]:
    """JAX frees a function's code with the function, so each shape gets a function of its own."""

    def run(arrays: dict[str, Any]) -> T:
        return function(**arrays, **dict(constants))

    run.__name__ = function.__name__
    return jax.jit(run)


def compiled(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator like `jax.jit`, which keeps code only for the most recently used functions and shapes.

    JAX itself keeps thousands, and each holds memory maps, of which a process has only so many.
    The arguments named in `static` must be hashable, and are compiled in.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = signature(function)
        lock = Lock()  # chains call from several threads, and must share one function so that it is traced once

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            bound = parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            arrays = dict(bound.arguments)
            constants = tuple((name, arrays.pop(name)) for name in static)
            leaves, structure = jax.tree.flatten(arrays)
            shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
            with lock:
                jitted: Any = _specialised(function, constants, (structure, shapes))
            return jitted(arrays)

        return call

    return decorate
