"""AnnData whose matrix stays in its .h5ad file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from multistudy.data.errors import DataError, listing
from multistudy.data.stored import chunk_rows, file_stamps


class BackedRows:
    """The X or a layer of an .h5ad file, dense or compressed by rows, with its tables of rows and of variables."""

    def __init__(self, path: Path, obs: pd.DataFrame, var_names: pd.Index, layer: str | None) -> None:
        import h5py

        self.path = path.absolute()
        self.obs = obs
        self.var_names = var_names
        self.key = "X" if layer is None else f"layers/{layer}"
        self.annotations = obs.columns
        self.columns = obs.columns.append(var_names)
        self.stamps = file_stamps([path])
        with h5py.File(path) as file:
            if self.key not in file:
                layers = listing(file.get("layers", ())) or "none"
                raise DataError(
                    f"{path} has no {'X' if layer is None else f'layer {layer!r}'}; its layers are {layers}."
                )
            if file[self.key].attrs.get("encoding-type") == "csc_matrix":
                raise DataError("This AnnData is stored by columns, so its rows can't be streamed. Save it as CSR.")

    @classmethod
    def open(cls, path: Path, layer: str | None) -> Self:
        """The rows of a file. AnnData's own backed mode would read every layer into memory."""
        import h5py
        from anndata.io import read_elem

        with h5py.File(path) as file:
            return cls(path, read_elem(file["obs"]), read_elem(file["var"]).index, layer)

    def labels(self, columns: Sequence[Any]) -> pd.DataFrame:
        """A few whole columns of `obs`."""
        return self.obs[list(columns)]

    def batches(self, columns: Sequence[Any], start: int, stop: int) -> Iterator[tuple[int, pd.DataFrame]]:
        """Chunks that cover the rows from `start` to `stop`, each with its first row's position."""
        import h5py

        size = chunk_rows(len(self.var_names))
        with h5py.File(self.path) as file:
            for first in range(start, stop, size):
                x = self._dense(file[self.key], first, min(first + size, stop))
                yield first, pd.DataFrame(x, columns=self.var_names, copy=False)[columns]

    def _dense(self, matrix: Any, start: int, stop: int) -> np.ndarray:
        if matrix.attrs.get("encoding-type") != "csr_matrix":
            return matrix[start:stop]
        # From the file's own arrays: AnnData's releases for Python 3.11 can't slice these under SciPy 1.17.
        from scipy.sparse import csr_array

        ends = matrix["indptr"][start : stop + 1]
        values = matrix["data"][ends[0] : ends[-1]]
        places = matrix["indices"][ends[0] : ends[-1]]
        return csr_array((values, places, ends - ends[0]), (stop - start, len(self.var_names))).toarray()
