# %% [markdown]
# # Why a non-local prior?
# A spike-and-slab prior asks whether each loading is negligible or real. A *local* slab has its peak at zero, so it
# explains a negligible loading nearly as well as the spike does. A *non-local* (MOM) slab vanishes at zero: to be in
# it, a loading has to be clearly something.

# %%
import numpy as np
import pandas as pd
from common import expression, options, show

import multistudy as ms

chosen = options()
kinds = ["normal", "mom"] if chosen.quick else ["normal", "mom", "laplace", "laplace-mom"]
show(ms.plots.priors(), "priors", chosen.out)

# %% [markdown]
# The dotted line is the chance that a loading of that size is in the slab. Under MOM it is zero at zero.
#
# Real data can't say which selections are wrong. So add decoys: copies of real variables with their rows shuffled
# within each study. They have no real loadings, so each one that is selected is a mistake. With `plain=True`,
# each prior shapes the whole fit, as in the paper.

# %%
data = expression(chosen, most=150)
frame, rng = data.to_frame(), np.random.default_rng(0)
decoys = (
    frame[data.variables].groupby(data.study).transform(lambda column: rng.permutation(column)).add_prefix("decoy ")
)
both = ms.Studies(pd.concat([frame, decoys], axis=1), data.study_column, list(data.terms.levels))

rows = {}
for kind in kinds:
    fit = ms.fit(ms.FactorRegression(kind, plain=True), both)
    selected, false = fit.loadings != 0, fit.inclusion.loc[decoys.columns]
    rows[kind] = {
        "factors": selected.shape[1],
        "real selected": selected.loc[data.variables].to_numpy().sum(),
        "decoys selected": (false > 0.5).to_numpy().sum(),
        "decoys' mean inclusion": false.mean(axis=None),
        "smallest selected": ms.plots.standard_loadings(fit).abs()[selected].min(axis=None),
    }
print(pd.DataFrame(rows).T.round(3).to_string())

# %% [markdown]
# The non-local priors give the decoys about half the probability, and their smallest selected loadings are larger.
# If small real loadings matter to you, use `"normal"`, or the dense `"mgp"`.
