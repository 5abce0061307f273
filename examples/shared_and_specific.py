# %% [markdown]
# # Simulate from the program, then find what the studies share
# The NumPyro program that defines the model also draws data from it.

# %%
import jax
import numpy as np
import pandas as pd
from numpyro.infer import Predictive

import multistudy as ms

model = ms.MultiStudyFactors(prior="mom")
study = np.repeat([0, 1, 2], 300)
# Fix a few sites, so that every factor has some loadings and the noise is moderate.
fixed = {
    "loadings_share": np.full((1, 2), 0.4),
    "specific_loadings_share": np.full((1, 3), 0.4),
    "precision": np.full((1, 3, 50), 2.0),
}
draw = Predictive(model.program, fixed)(jax.random.key(0), study, variables=50, shared=2, specific=[2, 1, 0])
frame = pd.DataFrame(np.asarray(draw["x"][0])).assign(study=study)

# %% [markdown]
# The fit isn't told the numbers of factors: two shared, and two, one and none of the studies' own.

# %%
fit = ms.fit(model, ms.Studies(frame, study="study"))
print(fit.summary())
print(fit.variance_explained.round(2))
