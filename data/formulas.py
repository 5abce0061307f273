"""Reading the covariates' formulas, such as "age + age^2 + stage*sex", as terms."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from multistudy.data.columns import Names, as_list, find, loose
from multistudy.data.errors import DataError

Term = tuple[Any, ...]  # the columns that are multiplied: ("age",), ("stage", "sex"), or ("age", "age") for a square
NAME = r"(?:`[^`]+`|(?<![\w.`])[^\W\d][\w.]*)"
POWER = rf"({NAME})\s*(?:\^|\*\*)\s*([1-9])(?![\w.])"
TIMES_ITSELF = rf"({NAME})\s*[*:]\s*\1(?![\w.]|\s*\^|\s*\*\*)"
MARK = "\x1f"  # joins a name to its power, while Formulaic takes the two for one name


def find_terms(columns: pd.Index, names: Names) -> list[Term]:
    """The terms that `names` stand for, in a table with these `columns`. Each name is a column or a formula."""
    terms = [tuple(find(columns, term, "covariate")) for term in written_terms(columns, names)]
    return list(dict.fromkeys(terms))


def written_terms(columns: pd.Index, names: Names) -> list[Term]:
    """The terms that `names` stand for, spelled as they were written. `columns` tell odd names from formulas."""
    terms: list[Term] = []
    for name in as_list(names):
        is_formula = isinstance(name, str) and re.search(r"[+*:~(^]", name) and loose(name) not in map(loose, columns)
        terms += _parse(name) if is_formula else [(name,)]
    return terms


def columns_of(terms: Sequence[Term]) -> list[Any]:
    """The columns that the `terms` use, each once."""
    return list(dict.fromkeys(name for term in terms for name in term))


def term_name(term: Term) -> str:
    """A term as it is written in a formula, such as "stage:sex" or "age^2"."""
    return ":".join(str(name) if power == 1 else f"{name}^{power}" for name, power in Counter(term).items())


def _parse(text: str) -> list[Term]:
    """A formula's terms. A saved fit must hold no code, so a formula may not call functions."""
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    if product := re.search(TIMES_ITSELF, text):
        raise DataError(f"In a formula, {product[0]} is just {product[1]}. Write its square as {product[1]}^2.")
    # To Formulaic, as to R, age^2 is age crossed with itself, which is age. R's users write I(age^2).
    plain = re.sub(rf"\bI\(\s*({POWER})\s*\)", r"\1", text)
    plain = re.sub(POWER, lambda power: f"`{power[1].strip('`')}{MARK}{power[2]}`", plain)
    try:
        formula = Formula(plain)
    except (FormulaicError, SyntaxError):
        formula = None
    terms = [term.factors for term in formula if term != "1"] if isinstance(formula, SimpleFormula) else []
    if not terms or any(factor.eval_method.value != "lookup" for term in terms for factor in term):
        raise DataError(
            f"The table has no covariate column {text!r}. A formula may join columns with +, : and *, and raise one to "
            "a power, as in age^2, with `backticks` around odd names. Give a logarithm or a spline as columns."
        )
    return [tuple(name for factor in term for name in _repeated(factor.expr)) for term in terms]


def _repeated(factor: str) -> list[str]:
    """A column's name, as many times as its power."""
    name, _, power = factor.partition(MARK)
    return [name] * int(power or 1)
