"""The `multistudy` command. Heavy imports wait until the arguments and the data have been checked."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

import multistudy as ms

if TYPE_CHECKING:
    from multistudy.data import Studies

app = typer.Typer(
    help="Bayesian analysis of several studies at once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Model(StrEnum):
    REGRESSION = "factor-regression"
    MULTI_STUDY = "multi-study-factors"
    ISING = "multi-ising"


MODELS = {  # each one's class, and the options that are its own
    Model.REGRESSION: ("FactorRegression", {"prior", "factors"}),
    Model.MULTI_STUDY: ("MultiStudyFactors", {"prior", "shared", "specific"}),
    Model.ISING: ("MultiIsing", {"likelihood", "linked"}),
}


def _data(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Data")


def _fitting(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Model and engine")


Out = Annotated[Path, typer.Option(help="The folder for the tables and report.html.", metavar="DIR")]
Columns = list[str] | None
Files = Annotated[
    list[Path], typer.Argument(help="CSV, TSV, Excel, Parquet or AnnData: one file, or one for each study.")
]
Samples = Annotated[Path | None, _data("A sample sheet. The data are then a matrix, either way round.", "FILE")]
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
    coding: Annotated[Columns, _data("What each answer stands for; nothing means missing.", "1=1,2=0,9=")] = None,
    transform: Annotated[str | None, _data("For counts and skewed amounts.", "log1p")] = None,
    drop_unlabelled: Annotated[
        bool, typer.Option("--drop-unlabelled", help="Drop rows with no study or covariate.", rich_help_panel="Data")
    ] = False,
    samples: Samples = None,
    sheet: Sheet = None,
    layer: Annotated[str | None, _data("The layer to read from an AnnData file.", "NAME")] = None,
    encoding: Encoding = "utf-8-sig",
    prior: Annotated[str | None, _fitting("mom, normal, laplace, laplace-mom, mgp or flat.")] = None,
    factors: Annotated[int | None, _fitting("factor-regression: the most factors.")] = None,
    shared: Annotated[int | None, _fitting("multi-study-factors: the most shared factors.")] = None,
    specific: Annotated[int | None, _fitting("multi-study-factors: the most factors of one study.")] = None,
    likelihood: Annotated[str | None, _fitting("multi-ising: auto, exact or pseudo.")] = None,
    linked: Annotated[bool | None, _fitting("multi-ising: whether groups may be related.")] = None,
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
    given |= {"likelihood": likelihood, "linked": linked}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if foreign := settings.keys() - MODELS[model][1]:
        raise typer.BadParameter(f"{model} takes no --{min(foreign)}.")
    with _progress() as show:
        from multistudy.data.answers import binary
        from multistudy.data.scaling import learn_scaling
        from multistudy.output import prepare

        show(f"Reading {', '.join(map(str, files))}")
        lists = {"covariates": covariates, "remove": remove, "variables": variables, "ignore": ignore}
        roles: dict[str, Any] = {role: _split(names) for role, names in (lists | {"categorical": categorical}).items()}
        roles |= {"coding": _coding(coding), "transform": transform, "drop_unlabelled": drop_unlabelled}
        roles |= {"samples": samples, "sheet": sheet, "layer": layer, "encoding": encoding, "reference": reference}
        data = ms.read(files, study, id=id, **roles)
        # The fit repeats these quick checks. Here, their errors need not wait for JAX.
        if model is not Model.ISING:
            learn_scaling(data)
        elif not (data.design.shape[1] or data.transform.name):
            binary(data.x, data.variables)
        prepare(out, [*files, *filter(None, [samples])])
        engine: dict[str, Any] = {"seed": seed, "max_iterations": max_iterations, "chains": chains}
        engine |= {"method": method, "draws": draws, "warmup": warmup}
        text = _run(getattr(ms, MODELS[model][0])(**settings), data, out, show, **engine)
    typer.echo(text)


@app.command()
def apply(
    saved: Annotated[Path, typer.Argument(metavar="FIT", exists=True, help="A fit.nc that `fit` wrote.")],
    files: Files,
    out: Out,
    id: Annotated[str | None, _data("The column that names the rows, if not the fit's.", "COL")] = None,
    ignore: Annotated[Columns, _data("Columns of a matrix that are no samples.", "A,B")] = None,
    samples: Samples = None,
    sheet: Sheet = None,
    encoding: Encoding = "utf-8-sig",
) -> None:
    """Score and correct new rows with a saved fit, even those of a batch that it never saw."""
    with _progress() as show:
        from multistudy.data.io.files import read_like
        from multistudy.output import prepare, write_results

        if (out / "fit.nc").exists():
            raise ValueError(f"{out} holds a fit and its results. Choose another output folder.")
        prepare(out, [*files, *filter(None, [samples])])
        show(f"Loading {saved}")
        _use_cache()
        result = ms.load(saved)
        rows = read_like(result.data, files, samples, sheet, encoding, id=id, ignore=_split(ignore))
        show(f"Applying it to {len(rows.x):,} rows")
        from multistudy.describing import describe_rows
        from multistudy.diagnostics.page import render

        description = describe_rows(result, rows)
        tables = result.row_tables(rows) | {"log_density": result.log_density(rows).to_frame()}
        names = write_results(out, tables, render(description.title, description.facts, description.notes, [], ""))
    typer.echo(f"{description}\n\nWritten to {out}: {', '.join(names)}")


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
    with _progress() as show:
        show("Loading the fits")
        _use_cache()
        table = ms.compare({str(path): ms.load(path) for path in saved}, method, folds, seed, show)
    shown = table[["rank", "elpd", "se", "elpd_diff", "dse", "weight", "method"]]
    typer.echo(f"{shown.to_string(float_format='{:,.2f}'.format)}\n\n{table.attrs['reason']}")
    typer.echo("A higher elpd is better. An elpd_diff within about two dse of zero is no clear difference.")


@app.command()
def demo(out: Out = Path("multistudy-demo")) -> None:
    """Correct the batches of a small bladder cancer study, and write the results."""
    with _progress() as show:
        from multistudy.output import prepare

        prepare(out)
        text = _run(ms.FactorRegression(), ms.datasets.bladder(), out, show, ms.datasets.BLADDER_CREDIT)
    typer.echo(f"{text}\n{ms.datasets.BLADDER_CREDIT}")


def _split(options: Columns) -> Columns:
    return options and [name.strip() for option in options for name in option.split(",") if name.strip()]


def _coding(options: Columns) -> dict[str, str | None]:
    pairs = [pair.rpartition("=") for pair in _split(options) or ()]
    coding = {answer.strip(): code.strip() or None for answer, _, code in pairs}
    if "" in coding or len(coding) < len(pairs):
        raise typer.BadParameter("--coding takes ANSWER=NUMBER once for each answer, as in 1=1,2=0,9=")
    return coding


def _use_cache() -> None:
    import jax
    from platformdirs import user_cache_path

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("multistudy")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _run(model: Any, data: "Studies", out: Path, show: Callable[..., None], credit: str = "", **options: Any) -> str:
    from multistudy.output import write_results

    _use_cache()
    show(f"Fitting {len(data.x):,} rows × {len(data.variables):,} variables")
    with warnings.catch_warnings(action="ignore", category=ms.ConvergenceWarning):  # the summary says so
        result = ms.fit(model, data, progress=lambda line: show(line, stage=False), **options)
    show("Checking the fit, and writing the tables and the report")
    from multistudy.report import page

    tables = result.tables() | {"checks": result.check()}
    report, *names = write_results(out, tables, page(result, credit), partial(result.save, draws=False))
    return f"{result.summary()}\n\nOpen {out / report}\nBeside it: {', '.join(names)}"


@contextmanager
def _progress() -> Iterator[Callable[..., None]]:
    """Show progress on standard error, and end on a message, not a traceback, if the input is at fault."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Starting")

            def show(text: str, stage: bool = True) -> None:
                progress.update(task, description=text)
                if stage and not console.is_terminal:
                    console.print(text)

            yield show
    except (ValueError, OSError, MemoryError) as error:
        console.print(f"Error: {error}")
        raise typer.Exit(1) from error
