"""Every public name explains itself, and the examples in the docstrings run."""

import doctest
import importlib
import inspect

import pytest
from test_layers import MODULES

import multistudy as ms
import multistudy.sklearn

WITH_EXAMPLES = [name for name, path in MODULES.items() if ">>>" in path.read_text(encoding="utf-8")]
SLOW = {"multistudy.comparing", "multistudy.factor_fit", "multistudy.program_fit", "multistudy.graph_fit"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.ci] * (name in SLOW)) for name in WITH_EXAMPLES]
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted > 0 == failed


def public_names():
    for module in ms, ms.plots, ms.measures, ms.models:
        yield from (getattr(module, name) for name in module.__all__)
    yield multistudy.sklearn.FactorTransformer
    for fit in ms.FactorFit, ms.GraphFit, ms.ProgramFit:
        yield from (getattr(fit, name) for name in dir(fit) if not name.startswith("_"))


def test_public_names_describe_their_parameters_and_what_they_return():
    for named in public_names():
        text = inspect.getdoc(named) or ""
        assert len(text) > 20, named
        if inspect.isfunction(named):
            signature = inspect.signature(named)
            described = text.partition("Parameters\n---")[2]
            assert [name for name in signature.parameters if name != "self" and name not in described] == [], named
            assert signature.return_annotation is None or "Returns\n---" in text, named
