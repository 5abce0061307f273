"""Imports are absolute, point one way, have no cycle, and cost nothing until they are needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ABOVE_ARRAYS = {"pandas", "xarray", "matplotlib", "formulaic", "arviz", "arviz_base", "arviz_stats", "arviz_plots"}
ALLOWED = {
    "models": {"models"},
    "inference": {"inference", "models"},
    "data": {"data"},
    "diagnostics": {"diagnostics", "data", "inference", "models"},
    "api": {"api", "diagnostics", "data", "inference", "models"},
}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["multistudy", *(part for part in parts if part not in ("api", "__init__"))])


MODULES = {module_name(path): path for folder in ALLOWED for path in (ROOT / folder).rglob("*.py")}


def imports(path):
    """The modules that a file imports anywhere, even inside functions or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def folder_of(module):
    return MODULES[module].relative_to(ROOT).parts[0]


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports_point_down(folder):
    found = {name for module, path in MODULES.items() if folder_of(module) == folder for name in imports(path)}
    assert {folder_of(name) for name in found if name.startswith("multistudy")} <= ALLOWED[folder]
    outside = {name.partition(".")[0] for name in found}
    if folder in ("models", "inference"):
        assert not outside & ABOVE_ARRAYS
    if folder == "data":
        assert not outside & {"jax", "numpyro"}


def test_no_import_is_in_a_cycle():
    graph = {module: {name for name in imports(path) if name in MODULES} for module, path in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def run(script, folder):
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_arviz_may_be_imported_first(tmp_path):
    run("import arviz_base.io_numpyro, multistudy.models, numpyro; numpyro.distributions.distribution.Unit", tmp_path)


def test_imports_are_lazy_and_change_no_setting(tmp_path):
    script = """
import sys, multistudy as ms, multistudy.cli, multistudy.output
ms.read, ms.DataError
assert "jax" not in sys.modules
import jax, numpyro
before = dict(jax.config.values)
[getattr(ms, name) for name in ms.__all__ if name not in ("plots", "compare", "compare_engines")]
assert not jax.live_arrays()
ms.fit(ms.FactorRegression(factors=2), ms.datasets.bladder()).corrected()
assert {name: jax.config.values[name] for name in before} == before
assert not {"matplotlib", "arviz_base"} & set(sys.modules)
"""
    run(script, tmp_path)
