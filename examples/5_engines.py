# %% [markdown]
# # One model by EM, VI, Gibbs and NUTS
# All four work on the same NumPyro program. The data are a few genes of four ovarian cancer cohorts.

# %%
import arviz_plots
import arviz_stats
from common import expression, options, ovarian, show

import multistudy as ms

chosen = options()
if chosen.data:
    data = expression(chosen, most=12)
else:
    frame, genes = ovarian(None)
    data = ms.Studies(frame, "study", variables=genes[:12])
model = ms.FactorRegression("mgp", factors=2, plain=True)  # NUTS is far slower with the batches' gains
length = {"chains": 2, "draws": 100, "warmup": 100} if chosen.quick else {}

# %% [markdown]
# `distance` is how far an engine's estimates lie from the Gibbs sampler's, in posterior standard deviations. `spread`
# is the width of its intervals, over the sampler's: EM has none. The first use of each engine includes compiling it.

# %%
print(ms.compare_engines(model, data, ["em", "vi", "nuts"], **length).round(2).to_string())

# %% [markdown]
# Each fit's `idata` goes straight into ArviZ. Chains that agree have an `r_hat` near 1, and traces that overlap.

# %%
fits = {method: ms.fit(model, data, method, **length) for method in ("vi", "gibbs")}
print(arviz_stats.summary(fits["gibbs"].idata, var_names=["factor_variance", "noise_variance"]))
traces = arviz_plots.plot_trace(fits["gibbs"].idata, var_names=["factor_variance"])
show(traces.viz["figure"].item(), "engine_traces", chosen.out)
print(fits["vi"].intervals("loadings").head(6).round(2))

# %% [markdown]
# Engines for one model should predict alike, and a different model need not. An `elpd_diff` within about two `dse` of
# zero is no clear difference.

# %%
fits["no factors"] = ms.fit(ms.FactorRegression(factors=0), data)
table = ms.compare(fits, folds=2 if chosen.quick else 5)
print(table[["elpd", "elpd_diff", "dse", "weight", "method"]].round(2), table.attrs["reason"], sep="\n")
