"""The results of a user's own NumPyro model."""

from multistudy.base import Fit
from multistudy.diagnostics.program import ProgramResult, describe
from multistudy.diagnostics.summary import Description


class ProgramFit(Fit):
    """A NumPyro model of your own, fitted by NUTS.

    `draws` and `idata` have its latent and deterministic sites. `log_density` and `multistudy.compare` need the
    rows along the first axis of each observed site. They integrate out any continuous latent variables that
    belong to a row.

    Examples
    --------
    >>> import numpy as np, numpyro, numpyro.distributions as dist, pandas as pd, multistudy as ms
    >>> def study_means(x, study, studies):
    ...     means = numpyro.sample("means", dist.Normal(0, 10).expand([studies, x.shape[1]]))
    ...     numpyro.sample("x", dist.Normal(means[study], 1), obs=x)
    >>> site = np.arange(200) % 2
    >>> frame = pd.DataFrame({"site": site, "a": np.random.default_rng(0).normal(1 + 4 * site)})
    >>> fit = ms.fit(study_means, ms.Studies(frame, "site"), chains=2, warmup=100, draws=200)
    >>> fit.draws["means"].mean((0, 1)).round().tolist()
    [[1.0], [5.0]]
    """

    _result: ProgramResult

    def _describe(self) -> Description:
        return describe(self._result)
