"""Writing a factor fit's results into an AnnData, where scanpy looks for them."""

from typing import Any

from multistudy.data import DataError
from multistudy.data.shapes import is_anndata
from multistudy.factor.results import FactorFit


def annotate(fit: FactorFit, adata: Any, key: str) -> None:
    if not is_anndata(adata):
        raise DataError(f"Expected an AnnData, not a {type(adata).__name__}.")
    if fit.data.layer == (layer := f"{key}_corrected"):
        raise DataError(f"The results would replace the layer that was fitted, {layer!r}. Choose another key.")
    rows, names = fit.data.like(adata, new_studies=True), fit.data.variables.map(str)
    # Everything is worked out first, so that an error leaves `adata` as it was.
    scores = fit.scores(rows).to_numpy(copy=True)
    loadings = fit.loadings.set_axis(names).reindex(adata.var_names, fill_value=0.0).to_numpy(copy=True)
    corrected = fit.corrected(rows).set_axis(names, axis=1).reindex(columns=adata.var_names).to_numpy(copy=True)
    adata.obsm[f"X_{key}"], adata.varm[f"{key}_loadings"], adata.layers[layer] = scores, loadings, corrected
    adata.uns[key] = {"summary": fit.summary(), "factors": fit.loadings.columns.to_numpy(object)}
