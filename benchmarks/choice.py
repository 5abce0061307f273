"""How often `compare` ranks the generating model first: python benchmarks/choice.py [--seeds N]"""

import argparse
from collections import Counter

import numpy as np
from graphs import trees
from workloads import simulate

import multistudy as ms

RIVALS = {
    "msfa-100": {"true": ms.MultiStudyFactors(), "pooled": ms.FactorRegression(), "dense": ms.FactorRegression("mgp")},
    "batch-250": {
        "true": ms.FactorRegression(),
        "dense": ms.FactorRegression("mgp"),
        "study factors": ms.MultiStudyFactors(),
        "flat": ms.FactorRegression("flat", factors=10),
    },
    "ising-10-same": {"true": ms.MultiIsing(), "unlinked": ms.MultiIsing(linked=False)},
}


def winner(name: str, seed: int) -> tuple[str, str]:
    """The first model, and how the models were compared."""
    if name.startswith("ising"):
        data = ms.Studies(trees(np.random.default_rng(seed), 10, 100, [0] * 4)[0], "group")
    else:
        work = simulate(name, seed)
        data = ms.Studies(work.frame, "study", work.terms)
    table = ms.compare({label: ms.fit(model, data) for label, model in RIVALS[name].items()})
    return table.index[0], table["method"].iloc[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(3000, 3000 + parser.parse_args().seeds)
    for name in RIVALS:
        print(name, dict(Counter(winner(name, seed) for seed in seeds)), flush=True)
