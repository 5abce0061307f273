"""Writing a factor fit's results into an AnnData, where scanpy looks for them."""

from typing import Any

import numpy as np
import pandas as pd

from multistudy.data import DataError
from multistudy.data.shapes import is_anndata
from multistudy.diagnostics.factor.result import FactorResult
from multistudy.diagnostics.factor.summary import describe


def annotate(result: FactorResult, adata: Any, key: str) -> None:
    """Write an embedding, the loadings and the corrected data. An error leaves `adata` as it was."""
    if not is_anndata(adata):
        raise DataError(f"Expected an AnnData, not a {type(adata).__name__}.")
    layer = f"{key}_corrected"
    if result.data.layer == layer:
        raise DataError(f"The results would replace the layer that was fitted, {layer!r}. Choose another key.")

    prediction = result.predict(result.read(adata))
    names = result.data.variables.map(str)
    # Scaled by its loadings' length, each factor counts in distances between rows as it does in the data.
    lengths = np.linalg.norm(np.r_[result.shared.mean, result.shared.background], axis=1)
    scores = prediction.scores(background=True) * lengths
    loadings = pd.DataFrame(result.scaling.to_units(result.shared.selected).T, names)
    corrected = pd.DataFrame(prediction.in_units(prediction.corrected()), columns=names)
    summary = str(describe(result))

    adata.obsm[f"X_{key}"] = scores
    adata.varm[f"{key}_loadings"] = loadings.reindex(adata.var_names, fill_value=0.0).to_numpy(copy=True)
    adata.layers[layer] = corrected.reindex(columns=adata.var_names).to_numpy(copy=True)
    adata.uns[key] = {"summary": summary, "factors": result.shared.names.to_numpy(object)}
