"""The `multistudy` command. Heavy imports wait until the arguments and the data have been checked."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import multistudy as ms
from multistudy.console import Show, echo, running

if TYPE_CHECKING:
    from multistudy.data import Studies
    from multistudy.results_folder import ResultsFolder

app = typer.Typer(
    help="Bayesian analysis of several studies at once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Model(StrEnum):
    """The models, as the command names them."""

    REGRESSION = "factor-regression"
    MULTI_STUDY = "multi-study-factors"
    ISING = "multi-ising"


OF_FACTOR_MODELS = "prior", "plain", "composition", "oblique", "likelihood"
MODELS = {  # each one's class, and the options that are its own
    Model.REGRESSION: ("FactorRegression", {"factors", *OF_FACTOR_MODELS}),
    Model.MULTI_STUDY: ("MultiStudyFactors", {"shared", "specific", *OF_FACTOR_MODELS}),
    Model.ISING: ("MultiIsing", {"likelihood", "linked", "ordinal", "plain"}),
}


def _data(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Data")


def _fitting(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Model and engine")


Out = Annotated[Path, typer.Option(help="The folder for the tables and report.html.", metavar="DIR")]
Columns = list[str] | None
Files = Annotated[
    list[Path],
    typer.Argument(help="CSV, TSV, Excel, Parquet, AnnData, SPSS, Stata or SAS: one file, or one for each study."),
]
Samples = Annotated[
    list[Path] | None,
    _data("A sample sheet; repeat it for one for each study. The data are then a matrix, either way round.", "FILE"),
]
Sheet = Annotated[str | None, _data("The sheet to read from a workbook.", "NAME")]
Encoding = Annotated[str, _data("A text file's encoding.")]


@app.command()
def fit(
    model: Annotated[
        Model, typer.Argument(metavar="MODEL", help="factor-regression, multi-study-factors or multi-ising.")
    ],
    files: Files,
    out: Out,
    study: Annotated[str | None, _data("The column that names each row's study or batch.", "COL")] = None,
    covariates: Annotated[Columns, _data("Columns whose effects are estimated and kept.", "A,B")] = None,
    remove: Annotated[Columns, _data("Columns whose effects are estimated and removed.", "A,B")] = None,
    reference: Annotated[str | None, _data("The study that correction makes the others like.", "LABEL")] = None,
    id: Annotated[str | None, _data("The column that names the rows.", "COL")] = None,
    ignore: Annotated[Columns, _data("Columns to leave out.", "A,B")] = None,
    variables: Annotated[Columns, _data("Columns to model; by default, all the others.", "A,B")] = None,
    categorical: Annotated[Columns, _data("Covariates whose numbers are categories.", "A,B")] = None,
    numeric: Annotated[Columns, _data("Covariates whose few whole numbers are no categories.", "A,B")] = None,
    coding: Annotated[
        Columns, _data("What each answer stands for. 9= makes 9 missing, and =0 makes an empty cell 0.", "1=1,2=0,9=")
    ] = None,
    missing: Annotated[
        Columns, _data("Values that mean missing; by column, as in age=999; or none, if all are real.", "-99,999")
    ] = None,
    weights: Annotated[str | None, _data("The column of survey weights.", "COL")] = None,
    library_size: Annotated[
        str | None, _data("The column of sequencing depths, or none. By default they are estimated.", "COL")
    ] = None,
    below_limit: Annotated[bool | None, _data("Whether empty cells lie below a detection limit.")] = None,
    transform: Annotated[str | None, _data("log for amounts, or log1p for counts.", "NAME")] = None,
    drop_unlabelled: Annotated[
        bool, typer.Option("--drop-unlabelled", help="Drop rows with no study or covariate.", rich_help_panel="Data")
    ] = False,
    samples: Samples = None,
    samples_in: Annotated[str | None, _data("rows or columns, for tables with no sample sheet.", "AXIS")] = None,
    sheet: Sheet = None,
    layer: Annotated[str | None, _data("The layer to read from an AnnData file.", "NAME")] = None,
    encoding: Encoding = "utf-8-sig",
    prior: Annotated[str | None, _fitting("mom, normal, laplace, laplace-mom, mgp or flat.")] = None,
    factors: Annotated[int | None, _fitting("factor-regression: the most factors.")] = None,
    shared: Annotated[int | None, _fitting("multi-study-factors: the most shared factors.")] = None,
    specific: Annotated[int | None, _fitting("multi-study-factors: the most factors of one study.")] = None,
    composition: Annotated[
        str | None, _fitting("Factor models: differs, to keep the studies' means along the factors; or same.")
    ] = None,
    oblique: Annotated[bool | None, _fitting("Factor models under mgp or flat: let the factors correlate.")] = None,
    likelihood: Annotated[
        str | None, _fitting("Factor models: normal, counts or ordinal. multi-ising: auto, exact or pseudo.")
    ] = None,
    linked: Annotated[bool | None, _fitting("multi-ising: whether groups may be related.")] = None,
    ordinal: Annotated[bool | None, _fitting("multi-ising: whether items may have ordered levels.")] = None,
    plain: Annotated[bool | None, _fitting("The published model, with none of the default's extensions.")] = None,
    method: Annotated[
        str | None, _fitting("vi (the default), svi, em, gibbs or nuts; multi-ising: gibbs, vi or nuts.")
    ] = None,
    chains: Annotated[int, _fitting("The number of a sampler's chains.")] = 4,
    draws: Annotated[int | None, _fitting("The length of each chain. After vi, it asks for intervals.")] = None,
    warmup: Annotated[int | None, _fitting("The steps to discard first.")] = None,
    seed: Annotated[int, _fitting("For everything that is random.")] = 0,
    max_iterations: Annotated[int, _fitting("The most iterations in all.")] = 10_000,
) -> None:
    """Fit a model to a table, print a summary, and write the results."""
    given = {"prior": prior, "factors": factors, "shared": shared, "specific": specific}
    given |= {"likelihood": likelihood, "linked": linked, "ordinal": ordinal}
    given |= {"plain": plain, "composition": composition, "oblique": oblique}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if foreign := settings.keys() - MODELS[model][1]:
        raise typer.BadParameter(f"{model} takes no --{min(foreign)}.")
    keywords: dict[str, Any] = {
        "covariates": _split(covariates),
        "remove": _split(remove),
        "reference": reference,
        "id": id,
        "ignore": _split(ignore),
        "variables": _split(variables),
        "categorical": _split(categorical),
        "numeric": _split(numeric),
        "coding": _coding(coding),
        "missing": _missing(missing),
        "weights": weights,
        "library_size": False if library_size == "none" else library_size,
        "below_limit": below_limit,
        "transform": transform,
        "drop_unlabelled": drop_unlabelled,
        "samples": samples or None,
        "samples_in": samples_in,
        "sheet": sheet,
        "layer": layer,
        "encoding": encoding,
    }
    engine: dict[str, Any] = {"method": method, "seed": seed, "max_iterations": max_iterations}
    engine |= {"chains": chains, "draws": draws, "warmup": warmup}
    with running() as show:
        from multistudy.results_folder import ResultsFolder

        show(f"Reading {', '.join(map(str, files))}")
        data = ms.read(files, study, **keywords)
        _check_early(model, data)
        folder = ResultsFolder(out)
        folder.prepare([*files, *(samples or ())])
        text = _run(getattr(ms, MODELS[model][0])(**settings), data, folder, show, **engine)
    echo(text)


@app.command()
def apply(
    saved: Annotated[Path, typer.Argument(metavar="FIT", exists=True, help="A model.nc or fit.nc that `fit` wrote.")],
    files: Files,
    out: Out,
    id: Annotated[str | None, _data("The column that names the rows, if not the fit's.", "COL")] = None,
    ignore: Annotated[Columns, _data("Columns of a matrix that are no samples.", "A,B")] = None,
    samples: Samples = None,
    sheet: Sheet = None,
    encoding: Encoding = "utf-8-sig",
) -> None:
    """Score and correct new rows with a saved fit, even those of a batch that it never saw."""
    with running() as show:
        from multistudy.data.io.files import read_like
        from multistudy.results_folder import REPORT, ResultsFolder, write_table

        folder = ResultsFolder(out)
        folder.prepare([saved, *files, *(samples or ())], saves_fit=False)
        show(f"Loading {saved}")
        _use_cache()
        fitted = ms.load(saved)
        rows = read_like(fitted.data, files, samples or None, sheet, encoding, id, _split(ignore))
        show(f"Applying it to {len(rows.x):,} rows")
        from multistudy.diagnostics.report.page import render
        from multistudy.diagnostics.summary import describe_rows

        description = describe_rows(fitted._result, fitted._describe().title, rows)
        tables = fitted._row_tables(rows)
        page = render(description.title, description.facts, description.notes, [], "")
        with folder.replacing() as scratch:
            for name, table in tables.items():
                write_table(table, scratch / f"{name}.csv")
            (scratch / REPORT).write_text(page, encoding="utf-8")
    echo("\n".join([f"{description}\n", f"Written to {out}: {', '.join(folder.written)}", *folder.notes]))


@app.command()
def compare(
    saved: Annotated[
        list[Path], typer.Argument(metavar="FITS", exists=True, help="Two or more fit.nc files, of the same rows.")
    ],
    method: Annotated[str, typer.Option(help="loo, kfold, or auto: LOO where it is reliable.")] = "auto",
    folds: Annotated[int, typer.Option(help="How many, for kfold.")] = 5,
    seed: Annotated[int, typer.Option(help="For the folds.")] = 0,
) -> None:
    """Rank saved fits by how well they predict rows that they haven't seen."""
    with running() as show:
        show("Loading the fits")
        _use_cache()
        table = ms.compare({str(path): ms.load(path) for path in saved}, method, folds, seed, show)
    shown = table[["rank", "elpd", "se", "elpd_diff", "dse", "weight", "method"]]
    echo(f"{shown.to_string(float_format='{:,.2f}'.format)}\n\n{table.attrs['reason']}")
    echo("A higher elpd is better. An elpd_diff within about two dse of zero is no clear difference.")


@app.command()
def demo(out: Out = Path("multistudy-demo")) -> None:
    """Correct the batches of a small bladder cancer study, and write the results."""
    with running() as show:
        from multistudy.results_folder import ResultsFolder

        folder = ResultsFolder(out)
        folder.prepare()
        text = _run(ms.FactorRegression(), ms.datasets.bladder(), folder, show, ms.datasets.BLADDER_CREDIT)
    echo(f"{text}\n{ms.datasets.BLADDER_CREDIT}")


def _split(options: Columns) -> Columns:
    """The items of an option that may be repeated, and may hold a list with commas."""
    if not options:
        return None
    return [name.strip() for option in options for name in option.split(",") if name.strip()]


def _coding(options: Columns) -> dict[str, str | None]:
    """The keyword `coding`, from items like 2=0."""
    items = [item.rpartition("=") for item in _split(options) or ()]
    coding = {answer.strip(): code.strip() or None for answer, equals, code in items if equals}
    if len(coding) < len(items):
        raise typer.BadParameter("--coding takes ANSWER=NUMBER once for each answer, as in 1=1,2=0,9=")
    return coding


def _missing(options: Columns) -> list[str] | dict[str, list[str]] | None:
    """The keyword `missing`, from items like -99, or like age=999, or from the word none."""
    items = _split(options)
    if items is None or not any("=" in item for item in items):
        return [] if items == ["none"] else items
    by_column: dict[str, list[str]] = {}
    for column, equals, code in (item.rpartition("=") for item in items):
        if not equals:
            raise typer.BadParameter("--missing takes either values, as in -99,999, or COLUMN=VALUE for every one.")
        by_column.setdefault(column.strip(), []).append(code)
    return by_column


def _check_early(model: Model, data: "Studies") -> None:
    """Run the quick checks that the fit will repeat, so that their errors need not wait for JAX's import."""
    from multistudy.data.answers import binary
    from multistudy.data.least_squares import learn_scaling

    if model is not Model.ISING:
        learn_scaling(data)
    elif not (data.design.shape[1] or data.transform.name):
        binary(data.x, data.variables)


def _use_cache() -> None:
    """Keep compiled code between runs."""
    import jax
    from platformdirs import user_cache_path

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("multistudy")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _run(model: Any, data: "Studies", folder: "ResultsFolder", show: Show, credit: str = "", **options: Any) -> str:
    """Fit the `model` and write its results. Returns the text to print."""
    from multistudy.results_folder import FIT, MODEL, REPORT, write_table

    _use_cache()
    show(f"Fitting {len(data.x):,} rows × {len(data.variables):,} variables")
    with warnings.catch_warnings(action="ignore", category=ms.ConvergenceWarning):  # the summary says so
        fitted = ms.fit(model, data, progress=lambda line: show(line, stage=False), **options)
    show("Checking the fit, and writing the tables and the report")

    def save(scratch: Path) -> None:
        fitted.save(scratch / FIT, draws=False)
        fitted.save(scratch / MODEL, draws=False, rows=False)

    # A second thread prepares and saves the fit while this one checks it and draws the report. The checks must end
    # before saving starts: both run the NumPyro program, whose handlers are shared by all threads.
    with folder.replacing() as scratch, ThreadPoolExecutor(1) as pool:
        pool.submit(fitted._result.prepare_prediction)
        tables = fitted._tables() | {"checks": fitted.check()}
        saving = pool.submit(save, scratch)
        for name, table in tables.items():
            write_table(table, scratch / f"{name}.csv")
        fitted.report(scratch / REPORT, credit)
        saving.result()
    beside = ", ".join(name for name in folder.written if name != REPORT)
    return "\n".join([f"{fitted.summary()}\n", f"Open {folder.path / REPORT}", f"Beside it: {beside}", *folder.notes])
