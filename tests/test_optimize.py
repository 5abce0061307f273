"""The fitting loop, on a problem whose answer is known."""

from typing import NamedTuple

import numpy as np

from multistudy.inference.optimize import Budget, Trace, ascend


class Point(NamedTuple):
    objective: float
    state: float
    accelerated: float


def test_an_accelerated_move_that_always_overshoots_is_shortened_until_it_helps():
    def step(state, previous, acceleration):
        plain = 0.99 * (state + acceleration.momentum * (state - previous))
        return Point(-(plain**2), plain, plain * (1 - 5 * acceleration.step_size))

    trace = Trace(window=4)
    *_, last = ascend(step, 1.0, trace, Budget(30), accelerate=True)
    assert (np.diff(trace.values) >= 0).all()
    assert abs(last.state) < 1e-3 * 0.99**30
