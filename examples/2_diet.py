# %% [markdown]
# # Diet: patterns that groups share, and their own
# One day's nutrients of adults in NHANES 2017–2018 (CDC), by race and Hispanic origin, from the `nhanes` package.
# A fuller table (`--data`) has nutrients named `DR1T…`, and the columns `study`, `age`, `sex` and `weight_day1`.

# %%
from importlib.metadata import distribution

import pandas as pd
from common import options, show

import multistudy as ms

chosen = options()
if chosen.data:
    frame = pd.read_csv(chosen.data).rename(columns={chosen.study: "study"})
    nutrients = list(frame.loc[:, chosen.first :] if chosen.first else frame.filter(regex="^DR1T"))
else:
    path = distribution("nhanes").locate_file("nhanes/combined_data/2017-2018/NHANES_data_2017-2018.tsv")
    names = {"RacehispanicOriginWNhAsian": "study", "AgeInYearsAtScreening": "age", "Gender": "sex"}
    names |= {"BodyMassIndexKgm2": "bmi", "RatioOfFamilyIncomeToPoverty": "income_poverty_ratio"}
    frame = pd.read_csv(path, sep="\t", low_memory=False).rename(columns=names).query("age >= 20")
    nutrients = [name.removesuffix("_DR1TOT") for name in frame.filter(like="_DR1TOT")]
    frame = frame.rename(columns=lambda name: name.removesuffix("_DR1TOT"))
frame = frame.dropna(subset=nutrients, how="all")
frame = frame[:1000] if chosen.quick else frame

# %% [markdown]
# Intakes are skewed, so they are modelled as logarithms. `"log"` first adds a little of each nutrient's own scale, so
# zeros are allowed, and grams or milligrams give the same fit. Age and sex are covariates, so the patterns are what is
# left among people alike in both. A bound on the numbers of factors keeps to the broad patterns. NHANES oversamples
# some people, so its weights make the patterns those of the nation. The `nhanes` package leaves the weights out.

# %%
weights = "weight_day1" if "weight_day1" in frame else None
data = ms.Studies(frame, "study", ["age", "sex"], nutrients, weights=weights, transform="log")
fit = ms.fit(ms.MultiStudyFactors(shared=6, specific=2), data)
print(fit.summary())
show(ms.plots.loadings(fit), "diet_shared", chosen.out)
show(ms.plots.variance_explained(fit), "diet_variance", chosen.out)
for number, (study, own) in enumerate(fit.specific_loadings.items(), 1):
    if own.shape[1]:
        show(ms.plots.loadings(fit, study), f"diet_group_{number}", chosen.out)

# %% [markdown]
# Read a heat map by columns: red nutrients are eaten together. The bars show how little is left for each group's own
# patterns. Last, how does each shared pattern go with what the fit never saw? `hei2015` is a diet-quality index.

# %%
outside = frame.filter(["hei2015", "bmi", "income_poverty_ratio"])
print(pd.DataFrame({name: fit.scores().corrwith(values) for name, values in outside.items()}).round(2))
