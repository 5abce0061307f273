"""Sample sheets, one table per study, workbooks, Parquet, AnnData and scikit-learn."""

import anndata
import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from workloads import bands

import multistudy as ms
from multistudy.data.io.files import read_like
from multistudy.sklearn import FactorTransformer

GENES = pd.DataFrame(np.arange(12).reshape(4, 3) / 8, ["s10", "007", "s2", "NA"], ["TP53", "1-Mar", "b"])
SHEET = pd.DataFrame({"id": GENES.index, "batch": ["NA", "None"] * 2, "age": [3.5, 4, 5, 9], "days": [1, 2, 3, 4]})
TABLE = SHEET.drop(columns="days").join(GENES, on="id")
ROLES = {"study": "batch", "covariates": "age", "id": "id"}


def assert_same(data):
    assert list(data.index) == list(GENES.index)
    assert list(data.variables) == list(GENES.columns)
    assert list(data.studies[data.study]) == list(SHEET["batch"])
    np.testing.assert_array_equal(np.c_[data.design, data.x], np.c_[SHEET["age"], GENES])


@given(order=st.permutations(range(4)), across=st.booleans(), named=st.booleans())
def test_a_sheet_joins_by_id_along_either_axis(order, across, named):
    matrix = GENES.T if across else GENES
    assert_same(
        ms.Studies(matrix, **ROLES | ({} if named else {"id": None}), samples=SHEET.iloc[order].reset_index(drop=True))
    )


@pytest.mark.parametrize("matrix", [GENES, GENES.T, GENES.T.rename_axis("gene")])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_a_matrix_and_a_sheet_in_files(tmp_path, matrix, suffix):
    for name, table, index in ("matrix", matrix, True), ("sheet", SHEET[::-1], False):
        write = {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}[suffix]
        write(tmp_path / f"{name}{suffix}", index=index)
    assert_same(ms.read(tmp_path / f"matrix{suffix}", **ROLES, samples=tmp_path / f"sheet{suffix}"))


@pytest.mark.parametrize("matrix", [GENES.reset_index(names="id"), GENES.T.reset_index(names="gene")])
@pytest.mark.parametrize("id", [None, "id"])
def test_row_numbers_are_not_taken_for_ids(tmp_path, matrix, id):
    sheet = SHEET[["batch", "id", "age"]][::-1]
    for name, table in ("matrix", matrix), ("sheet", sheet):
        table.set_axis(range(1, len(table) + 1)).to_csv(tmp_path / f"{name}.csv")
    assert_same(ms.read(tmp_path / "matrix.csv", **ROLES | {"id": id}, samples=tmp_path / "sheet.csv"))
    assert_same(ms.Studies(matrix, **ROLES | {"id": id}, samples=sheet))


def test_a_matrix_without_names_is_not_joined_by_position(tmp_path):
    SHEET.to_csv(tmp_path / "sheet.csv")
    for matrix, index, message in (GENES.T, False, "have no name"), (GENES.reset_index(drop=True), True, "neither"):
        matrix.to_csv(tmp_path / "matrix.csv", index=index)
        with pytest.raises(ms.DataError, match=message):
            ms.read(tmp_path / "matrix.csv", "batch", samples=tmp_path / "sheet.csv")


def test_unmatched_ids_are_listed():
    with pytest.raises(ms.DataError, match=r"lacks 1 ID of the matrix: '007'.*no data are '7'"):
        ms.Studies(GENES.T, **ROLES, samples=SHEET.replace("007", "7"))
    with pytest.raises(ms.DataError, match="neither"):
        ms.Studies(GENES.T, **ROLES, samples=SHEET.assign(id=list("wxyz")))
    with pytest.raises(ms.DataError, match="IDs in the sample sheet appear more than once: 's2'"):
        ms.Studies(GENES.T, **ROLES, samples=SHEET.replace("s10", "s2"))
    data = ms.Studies(GENES.T, **ROLES, samples=SHEET.replace("007", "7"), drop_unlabelled=True)
    assert (list(data.dropped), list(data.unmatched)) == (["007"], ["7"])
    assert_same(ms.Studies(GENES.T.assign(about="a gene"), **ROLES, samples=SHEET, ignore="about"))


def test_one_file_per_study_is_matched_by_name(tmp_path):
    first, second = tmp_path / "north.csv.gz", tmp_path / "south.tsv"
    GENES[:2].to_csv(first, index=False)
    GENES[2:].rename(columns={"TP53": "tp53", "b": "c"}).iloc[:, ::-1].to_csv(second, sep="\t", index=False)
    data = ms.read([first, second])
    assert (list(data.studies), list(data.variables)) == (["north", "south"], ["TP53", "1-Mar", "b", "c"])
    assert list(data.index) == ["north:1", "north:2", "south:1", "south:2"]
    np.testing.assert_array_equal(data.x[1:3] * 8, [[3, 4, 5, np.nan], [6, 7, np.nan, 8]])
    with pytest.raises(ms.DataError, match=r"In .*west.csv: Can't read"):
        ms.read({"a": first, "b": tmp_path / "west.csv"})
    GENES.assign(c=0).to_csv(tmp_path / "east.csv")
    assert read_like(data, tmp_path / "east.csv", None, None, "utf-8").sizes["east"] == 4
    with pytest.raises(ms.DataError, match="no study column 'btch', but there is a column 'batch'"):
        ms.Studies({"a": TABLE, "b": TABLE}, "btch")
    with pytest.raises(ms.DataError, match="shares no variable"):
        ms.Studies({"a": GENES[:2], "b": GENES[2:].add_prefix("other")})


def test_a_workbook_with_a_title_and_several_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Expression, by batch": []}).to_excel(book, sheet_name="data", index=False)
        TABLE.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        SHEET.to_excel(book, sheet_name="notes")
    assert_same(ms.read(path, **ROLES, sheet="data"))
    with pytest.raises(ms.DataError, match="sheets 'data', 'notes'"):
        ms.read(path, **ROLES)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".h5ad"])
def test_damaged_files_get_a_message(tmp_path, suffix):
    (path := tmp_path / f"table{suffix}").write_text("a,b\n1,2\n")
    with pytest.raises(ms.DataError, match="Can't read"):
        ms.read(path)


def test_parquet_with_the_ids_as_its_index(tmp_path):
    TABLE.set_index("id").to_parquet(tmp_path / "table.parquet")
    assert_same(ms.read(tmp_path / "table.parquet", **ROLES))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_anndata_is_read_dense_or_sparse(tmp_path, form, write_h5ad):
    adata = anndata.AnnData(form(GENES.to_numpy()), SHEET.set_index("id"), pd.DataFrame(index=GENES.columns))
    write_h5ad(tmp_path / "cells.h5ad", adata.X, adata.obs, adata.var_names)
    assert_same(ms.read(tmp_path / "cells.h5ad", "batch", "age"))
    adata.layers["logged"], adata.X = adata.X.copy(), adata.X * 0
    assert_same(ms.Studies(adata, "batch", "age", layer="logged"))


def test_too_large_an_anndata_is_refused_before_it_is_made_dense():
    with pytest.raises(ms.DataError, match="would need about 96 GB"):
        ms.Studies(anndata.AnnData(sparse.csr_matrix((200_000, 20_000))))


WORK = bands(np.random.default_rng(0), 200, 100, batches=2)


def test_results_are_written_where_scanpy_looks():
    labels = WORK.frame[["study", "v0"]].rename(str)
    adata = anndata.AnnData(sparse.csr_matrix(np.c_[np.ones(200), WORK.x]), labels)
    result = ms.fit(ms.FactorRegression(), ms.Studies(adata, "study", "v0", ignore="0"))
    result.annotate(adata := adata[::-1].copy())
    lengths = np.linalg.norm(result._result.shared.mean, axis=1)  # of the standardised loadings, before selection
    np.testing.assert_allclose(adata.obsm["X_multistudy"], result.scores()[::-1] * lengths, atol=1e-10)
    np.testing.assert_array_equal(adata.varm["multistudy_loadings"][1:], result.loadings)
    np.testing.assert_allclose(adata.layers["multistudy_corrected"][:, 1:], result.corrected()[::-1], atol=1e-10)
    assert np.isnan(adata.layers["multistudy_corrected"][:, 0]).all()


def test_a_cross_validated_pipeline_gets_the_studies_as_metadata():
    signal = WORK.mean - WORK.covariates @ WORK.effects - 2 * (WORK.study[:, None] == 0)
    outcome, pipeline = signal[:, 0] > 0, make_pipeline(FactorTransformer(), LogisticRegression())
    with sklearn.config_context(enable_metadata_routing=True):
        metadata = {"study": WORK.study, "covariates": WORK.covariates}
        scores = cross_val_score(pipeline, WORK.x, outcome, cv=StratifiedKFold(2), params=metadata, error_score="raise")
    assert scores.mean() > 0.8
    with pytest.raises(ValueError, match="both fit and transform"):
        FactorTransformer().fit(WORK.x, **metadata).transform(WORK.x)


def test_the_transformer_matches_columns_by_name():
    x = pd.DataFrame(WORK.x).add_prefix("g")
    covariates = pd.DataFrame({"dose": WORK.covariates[:, 0], "age": np.random.default_rng(0).uniform(20, 80, 200)})
    transformer = FactorTransformer()
    expected = transformer.fit_transform(x, study=WORK.study, covariates=covariates)
    for other in covariates[["age", "dose"]], covariates.assign(note="x").iloc[:, ::-1], covariates.to_numpy():
        np.testing.assert_array_equal(transformer.transform(x.iloc[:, ::-1], WORK.study, other), expected)
    with pytest.raises(ValueError, match="no covariate column 'age'"):
        transformer.transform(x, WORK.study, covariates.rename(columns={"age": "weight"}))
    with pytest.raises(ValueError, match="as many `covariates`"):
        transformer.transform(x, WORK.study)


def test_a_grid_search_sets_the_models_fields():
    model = ms.FactorRegression(ms.SpikeSlabPrior())
    changed = FactorTransformer(model).set_params(model__factors=2, model__prior__a=3.0, seed=1)
    assert changed.model == ms.FactorRegression(ms.SpikeSlabPrior(a=3.0), 2)
    assert changed.get_params()["model__prior__a"] == 3
    with pytest.raises(ValueError, match="Invalid parameter 'factor'"):
        changed.set_params(model__factor=2)

    def columns(transformer, x, y=None):
        return transformer.transform(x).shape[1]

    search = GridSearchCV(FactorTransformer(), {"model__factors": [0, 2]}, scoring=columns, cv=2, refit=False)
    assert search.fit(WORK.x).cv_results_["mean_test_score"].tolist() == [0, 2]


@pytest.mark.parametrize("output", ["scores", "corrected"])
@pytest.mark.long
def test_estimator_checks(output):
    results = check_estimator(FactorTransformer(output=output), on_skip=None)
    assert {result["status"] for result in results} <= {"passed", "skipped"}
