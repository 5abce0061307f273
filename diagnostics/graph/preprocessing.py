"""How a table's answers become levels 0, 1, …, and its covariates standardised ones."""

import warnings
from typing import NamedTuple

import numpy as np

from multistudy.data import DataError, Studies
from multistudy.data.answers import GIVE_CODING, binary
from multistudy.data.errors import count, listing
from multistudy.models.base import Observations
from multistudy.models.graph import Levels

MAX_LEVELS = 11
MAX_TERMS = 50  # columns of the design
USUAL_CODES = (7, 8, 9)  # for "refused" and "don't know", beyond the end of a short scale


class Preprocessing(NamedTuple):
    """What was learned from the training table, and is applied to any other."""

    signed: np.ndarray  # (p,): which items are coded −1/+1
    lowest: np.ndarray  # (p,): the answer at level 0, among the others
    levels: np.ndarray  # (p,): each item's number of levels
    covariate_centre: np.ndarray  # (S, C)
    whitening: np.ndarray  # (C, C): centred covariates times this are uncorrelated, with unit variance

    @classmethod
    def learn(cls, data: Studies, ordinal: bool) -> "Preprocessing":
        """From the training `data`, in which every item has an answer. Raises a `DataError` if they don't suit."""
        return cls(*(_ordinal_items(data) if ordinal else _binary_items(data)), *_covariate_scaling(data))

    @classmethod
    def of_binary(cls, signed: np.ndarray, groups: int) -> "Preprocessing":
        """For binary items, of which some are `signed`, and no covariates."""
        return cls(signed, np.zeros(len(signed), int), np.full(len(signed), 2), np.zeros((groups, 0)), np.zeros((0, 0)))

    @property
    def item_levels(self) -> Levels:
        """Each item's number of levels, as the model takes them."""
        return Levels(self.levels.tolist())

    def observations(self, data: Studies) -> Observations:
        """The rows of `data` as the engines take them."""
        covariates = (data.design.to_numpy() - self.covariate_centre[data.study]) @ self.whitening
        return Observations(self._answers(data), data.study, covariates, data.weight)

    def _answers(self, data: Studies) -> np.ndarray:
        z = np.where(self.signed, (data.x + 1) / 2, data.x - self.lowest)
        nearest = z.clip(0, self.levels - 1)
        # The training rows may well have lacked the rare end of a scale.
        beyond = abs(z - nearest)
        wrong = ((z % 1 > 0) | (beyond > (self.levels > 2))).any(0)
        if wrong.any():
            raise DataError(
                f"These items have answers that the training rows' scales lack: {listing(data.variables[wrong])}. "
                f"{GIVE_CODING}"
            )
        if (beyond > 0).any():
            warnings.warn(
                f"{count(int((beyond > 0).sum()), 'answer lies', 'answers lie')} one level beyond those of the "
                f"training rows, in {listing(data.variables[(beyond > 0).any(0)])}. The nearest level is used.",
                stacklevel=2,
            )
        return nearest


def _binary_items(data: Studies) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        _, signed = binary(data.x, data.variables)
    except DataError as error:
        raise DataError(f"{error} If they are ordered levels, set ordinal=True (--ordinal).") from None
    return Preprocessing.of_binary(signed, 0)[:3]


def _ordinal_items(data: Studies) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An item's levels are the whole numbers from its lowest answer to its highest, whether or not all are used."""
    signed = []
    lowest = []
    levels = []
    for item, column in zip(data.variables, data.x.T, strict=True):
        answers = np.unique(column[~np.isnan(column)])
        is_signed = answers.tolist() == [-1, 1]
        if not is_signed:
            _require_scale(item, answers, item in data.codes)
        signed.append(is_signed)
        lowest.append(0 if is_signed or answers.tolist() == [1] else int(answers[0]))
        levels.append(2 if is_signed else max(int(answers[-1] - answers[0]) + 1, 2))
    return np.array(signed), np.array(lowest), np.array(levels)


def _require_scale(item: object, answers: np.ndarray, is_coded: bool) -> None:
    """Refuse `answers` that aren't levels, and a code that would be taken for a far level."""
    found = f"{item!r} has the answers {listing((f'{answer:g}' for answer in answers), MAX_LEVELS + 1)}"
    if (answers % 1 != 0).any() or answers[-1] - answers[0] >= MAX_LEVELS:
        raise DataError(
            f"An ordinal item takes up to {MAX_LEVELS} consecutive whole numbers, but {found}. {GIVE_CODING}"
        )
    for gap in np.flatnonzero(np.diff(answers) > 2):
        if not is_coded and (np.isin(answers[gap + 1 :], USUAL_CODES).all() or answers[gap] < 0 <= answers[gap + 1]):
            raise DataError(f"{found}, of which some look like codes for no answer. {GIVE_CODING}")


def _covariate_scaling(data: Studies) -> tuple[np.ndarray, np.ndarray]:
    """Each group's means, and the whitening matrix. Uncorrelated covariates let their effects be drawn one by one."""
    design = data.design
    if design.shape[1] > MAX_TERMS:
        raise DataError(f"A graph takes at most {MAX_TERMS} columns of covariates, not {design.shape[1]:,}. Use fewer.")
    centre = design.groupby(data.study).mean().reindex(range(len(data.studies))).to_numpy(float)
    centred = design.to_numpy(float) - centre[data.study]
    root = np.asarray(np.linalg.qr(centred, mode="r"))
    explained = abs(root.diagonal()) <= 1e-8 * np.linalg.norm(design.to_numpy(float), axis=0)[: len(root)]
    if explained.any() or len(root) < design.shape[1]:
        raise DataError(
            f"The groups and the other covariates determine {listing(design.columns[: len(root)][explained])}, so no "
            "effect can be estimated. Leave that out: each group has its own main effects already."
        )
    return centre, np.linalg.inv(root * np.sign(root.diagonal())[:, None]) * len(design) ** 0.5
