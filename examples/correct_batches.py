# %% [markdown]
# # Remove a batch effect and keep the biology
# The bladder samples were processed in five batches, and some batches hold only one kind of sample.
# Naming cancer status as a covariate keeps its effect out of the correction.

# %%
import pandas as pd

import multistudy as ms

data = ms.datasets.bladder()
fit = ms.fit(ms.FactorRegression(), data)
print(fit.summary())

# %% [markdown]
# Batches 1, 2 and 5 all have tumours. After correction, the tumours' means agree across them.

# %%
tumours = data.design["cancer[T.Cancer]"].to_numpy() == 1
for name, table in {"before": pd.DataFrame(data.x), "after": fit.corrected()}.items():
    means = table[tumours].groupby(data.study[tumours]).mean()
    print(f"Spread of the batches' tumour means {name} correction: {means.std().mean():.2f}")

# %% [markdown]
# Each factor is a set of probes that vary together, beyond batch and status.

# %%
print(fit.loadings["F1"].nlargest(5).round(2))
