"""The fitting loop, on a problem whose answer is known."""

from typing import NamedTuple

import numpy as np

from multistudy.inference.loop import Budget, Trace, ascend


class Point(NamedTuple):
    objective: float
    safe: float
    bold: float


def test_a_bold_move_that_always_overshoots_is_shortened_until_it_helps():
    def step(state, anchor, stride):
        safe = 0.99 * (state + stride.momentum * (state - anchor))
        return Point(-(safe**2), safe, safe * (1 - 5 * stride.reach))

    trace = Trace(window=4)
    *_, last = ascend(step, 1.0, trace, Budget(30), accelerate=True)
    assert (np.diff(trace.values) >= 0).all()
    assert abs(last.safe) < 1e-3 * 0.99**30
