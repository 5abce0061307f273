"""Which study has which factor."""

from dataclasses import dataclass

import numpy as np

from multistudy.models.arrays import Array


@dataclass(frozen=True)
class Structure:
    """The shape of a factor model.

    Factors are numbered with the shared ones first, and then each study's own in turn. A row has scores
    only for the factors of its study, so one place among the scores serves a different factor in each study.

    Parameters
    ----------
    variables : int
        The number of variables, p.
    shared : int
        The number of factors that every study has.
    specific : tuple of int
        The number of each study's own factors. Its length is the number of studies.

    Examples
    --------
    >>> Structure(variables=10, shared=1, specific=(2, 0, 1)).membership.astype(int)
    array([[1, 1, 1, 0],
           [1, 0, 0, 0],
           [1, 0, 0, 1]])
    """

    variables: int
    shared: int
    specific: tuple[int, ...]

    @property
    def studies(self) -> int:
        """The number of studies, S."""
        return len(self.specific)

    @property
    def scores(self) -> int:
        """The number of scores that each row has: enough for the study with the most factors."""
        return self.shared + max(self.specific)

    @property
    def owner(self) -> np.ndarray:
        """The study of each specific factor."""
        return np.repeat(np.arange(self.studies), self.specific)

    @property
    def specific_order(self) -> np.ndarray:
        """Each specific factor's place, from 0, among those of its study."""
        return np.concat([np.arange(count) for count in self.specific])

    @property
    def membership(self) -> np.ndarray:
        """Whether each study has each factor, (S, factor)."""
        own = self.owner == np.arange(self.studies)[:, None]
        return np.c_[np.ones((self.studies, self.shared), bool), own]

    def own_factors(self, study: int) -> slice:
        """Where one study's factors lie among all the specific ones."""
        start = sum(self.specific[:study])
        return slice(start, start + self.specific[study])

    def on_all_factors(self, scores: Array, study: Array) -> Array:
        """Rows' `scores` (n, score) as scores on all the factors, with zeros on those that their `study` lacks."""
        place = np.r_[np.arange(self.shared), self.shared + self.specific_order]
        return scores[:, place] * scores.__array_namespace__().asarray(self.membership)[study]

    def by_study(self, specific: np.ndarray) -> np.ndarray:
        """Values (…, specific factor, p) as (…, S, place, p), with zeros where a study has fewer factors."""
        *leading, _, variables = specific.shape
        result = np.zeros((*leading, self.studies, max(self.specific), variables), specific.dtype)
        result[..., self.owner, self.specific_order, :] = specific
        return result
