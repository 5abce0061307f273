"""Imports point one way, and cost nothing until they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ABOVE_ARRAYS = {"pandas", "xarray", "matplotlib", "formulaic", "arviz", "arviz_base", "arviz_stats", "arviz_plots"}
ALLOWED = {
    "models": {"models"},
    "inference": {"inference", "models"},
    "diagnostics": {"diagnostics", "inference", "models"},
    "data": {"data"},
}


def imports(path):
    """Each imported module's name in parts, with relative ones resolved."""
    package = ("multistudy", *path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield [*base, *(node.module or node.names[0].name).split(".")]


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_point_down(folder):
    found = [name for path in (ROOT / folder).rglob("*.py") for name in imports(path)]
    assert {"".join(name[1:2]) for name in found if name[0] == "multistudy"} <= ALLOWED[folder]
    if folder in ("models", "inference"):
        assert not {name[0] for name in found} & ABOVE_ARRAYS


def test_arviz_may_be_imported_first(tmp_path):
    script = "import arviz_base.io_numpyro, multistudy.models, numpyro; numpyro.distributions.distribution.Unit"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_imports_are_lazy_and_change_no_setting(tmp_path):
    script = """
import sys, multistudy as ms, multistudy.cli, multistudy.output
ms.read, ms.DataError
assert "jax" not in sys.modules
import jax, numpyro
before = dict(jax.config.values)
[getattr(ms, name) for name in ms.__all__ if name not in ("plots", "compare")]
assert not jax.live_arrays()
ms.fit(ms.FactorRegression(factors=2), ms.datasets.bladder()).corrected()
assert {name: jax.config.values[name] for name in before} == before
assert not {"matplotlib", "arviz_base"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
