# %% [markdown]
# # Cancer cohorts: correct the batches, then predict survival
# Four ovarian cancer cohorts. Their genes were chosen for their link with survival in these same patients, so every
# concordance here is optimistic; the comparison between methods is still fair. A table of your own (`--data`) needs
# the columns `os_days` and `os_event`, with the genes after them.

# %%
import numpy as np
import pandas as pd
from common import folds, options, ovarian, show
from rivals import combat, concordance, cox_risk
from sklearn.decomposition import PCA

import multistudy as ms

chosen = options()
frame, genes = ovarian(chosen.data, chosen.study, chosen.first)
genes = genes[:30] if chosen.quick else genes

fit = ms.fit(ms.FactorRegression(), ms.Studies(frame, "study", variables=genes))
print(fit.summary())
show(ms.plots.scores(fit), "cohort_scores", chosen.out)
show(ms.plots.top_variables(fit, factors=fit.loadings.columns[:3]), "cohort_genes", chosen.out)

# %% [markdown]
# The cohorts overlap in the plot of scores, as their own means and noise are modelled apart. The bars name each
# factor's genes.
#
# Now predict. The correction, the factors and the Cox model are all fitted inside each fold, and the held-out
# patients only pass through them. ComBat gets as many principal components as we fit factors, the
# unnamed background included.

# %%
fold, risks = folds(frame["study"], 2 if chosen.quick else 10), {}
for k in np.unique(fold):
    train, test = frame[fold != k], frame[fold == k]
    fit = ms.fit(ms.FactorRegression(), ms.Studies(train, "study", variables=genes))
    correct = combat(train, genes)
    scores = fit.scores(background=True)
    components = PCA(scores.shape[1], random_state=0).set_output(transform="pandas").fit(correct(train))
    features = {
        "factor regression": (scores, fit.scores(test, background=True)),
        "ComBat, then PCA": (components.transform(correct(train)), components.transform(correct(test))),
    }
    for name, (known, new) in features.items():
        risks.setdefault(name, np.zeros(len(frame)))[fold == k] = cox_risk(train, known, new)

groups = frame.groupby(["study", fold]).ngroup().to_numpy()
print(pd.Series({name: concordance(frame, risk, groups) for name, risk in risks.items()}, name="concordance").round(3))

# %% [markdown]
# A concordance of 0.5 is a coin toss. Pairs are formed within a cohort, so that no method gains by knowing which
# cohort lives longer. With a few hundred deaths, a gap of 0.02 is within chance.
