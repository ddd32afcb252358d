"""The commands and their flags. Each imports its work when it runs, so that `--help` is instant."""

import functools
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import samerun
from samerun.base.errors import ConfigError, require_package
from samerun.cli.output import reporting_errors, rows, show
from samerun.parallel.place import Place
from samerun.tracking import folds
from samerun.tracking.folder import existing_run

app = typer.Typer(
    help="A PyTorch trainer that gives the same run however you run it. To see it work: samerun train classify",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SOURCE = typer.Argument(
    metavar="RECIPE|CONFIG",
    help="classify, segment, diffusion, dialogue, lm, preference, grpo, my_module:build, or a YAML or JSON file.",
)
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, such as runs/latest.")]
Model = Annotated[
    str,
    typer.Argument(metavar="RUN|MODEL", help="A run folder, an exported folder, or a model on the Hugging Face hub."),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings to change.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Weights = Annotated[
    str | None, typer.Option(metavar="best|final|STEP", help="Which weights. By default the best, else the final.")
]
RecipeName = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="The run's recipe, if it is your own: allows importing it."),
]


def _run(command: Callable[[], object], processes: int, max_restarts: int = 0) -> None:
    if processes == 1 and not max_restarts:
        command()
        return
    from samerun.parallel.launcher import launch

    sys.exit(launch(functools.partial(reporting_errors, command), processes, max_restarts))


def _print_version(asked: bool) -> None:
    if asked:
        show(f"samerun {samerun.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command(add_help_option=False)
def train(
    context: typer.Context,
    source: Annotated[str | None, _SOURCE] = None,
    overrides: Overrides = None,
    procs: Annotated[int, typer.Option(metavar="N", min=1, help="Train on this many processes.")] = 1,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", min=0, help="Start again up to this often after a crash or a kill.")
    ] = 0,
    fresh: Annotated[bool, typer.Option("--fresh", help="Set the run's old folder aside and start over.")] = False,
    accept_changes: Annotated[bool, typer.Option("--accept-changes", help="Resume although settings changed.")] = False,
    resume_from: Annotated[Path | None, typer.Option(metavar="PATH", help="Go on from this checkpoint.")] = None,
    init_from: Annotated[Path | None, typer.Option(metavar="PATH", help="Start a new run from these weights.")] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="A few updates on a little data, in a scratch folder.")
    ] = False,
    show_help: Annotated[bool, typer.Option("-h", "--help", help="Show this. After a recipe, also its keys.")] = False,
) -> None:
    """Train, or go on with the same run if it was stopped."""
    if show_help:
        show(context.get_help())
        if source is not None:
            from samerun.cli.describe import recipe_help

            show(recipe_help(source))
        return
    if source is None:
        raise ConfigError("Say what to train: a recipe or a config file, as in `samerun train classify`.")
    if resume_from and init_from:
        raise ConfigError("--resume-from continues a run and --init-from starts a new one. Give only one of them.")
    if (procs > 1 or max_restarts) and (launched := Place.of_this_process().size) > 1:
        raise ConfigError(
            f"This is one of {launched} processes that torchrun or srun has started. "
            "Leave out --procs and --max-restarts, or give them to that launcher."
        )
    from samerun.cli.train import Flags, train_command

    settings = [*(overrides or ()), *([f"train.init_from={init_from}"] if init_from else ())]
    flags = Flags(fresh, accept_changes, resume_from, debug, [source, *settings])
    _run(functools.partial(train_command, source, settings, flags), procs, max_restarts)


@app.command()
def sweep(
    source: Annotated[str, _SOURCE],
    over: Annotated[
        list[str],
        typer.Option(
            metavar="KEY=VALUES",
            help="A list a,b,c, or a range LOW:HIGH or LOW:HIGH:log. Values of train.seed repeat every trial.",
        ),
    ],
    overrides: Overrides = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default the whole grid, or 20 if there is a range.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="What ranks the trials. By default checkpoints.best.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Where the trials go. By default runs/sweep-<hash>.")
    ] = None,
    no_prune: Annotated[bool, typer.Option("--no-prune", help="Train every trial to its end.")] = False,
    procs: Annotated[int, typer.Option(metavar="N", min=1, help="Train each trial on this many processes.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Try many settings and rank them, or go on with the same sweep if it was stopped."""
    require_package("optuna", "sweep")
    if Place.of_this_process().size > 1:
        raise ConfigError("A sweep starts its own processes. Start it once, without torchrun, and give it --procs N.")
    from samerun.cli.sweep import Options, sweep_command

    sweep_command(source, overrides or [], Options(over, trials, metric, folder, not no_prune, procs, as_json))


@app.command()
def inspect(
    source: Annotated[str, _SOURCE],
    overrides: Overrides = None,
    example: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Show this training example, counted from 0.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the model would be trained on. Trains nothing."""
    from samerun.cli import describe
    from samerun.config.loading import load_config
    from samerun.experiments.experiment import Experiment

    with redirect_stdout(sys.stderr):
        experiment = Experiment(*load_config(source, overrides or []))
        summary = experiment.data_summary()
        if example is not None:
            summary["train"]["shown"] = [describe.example(experiment, example)]
    show(json.dumps(summary) if as_json else describe.format_summary(experiment, summary))


@app.command()
def evaluate(
    run: Run, overrides: Overrides = None, weights: Weights = None, recipe: RecipeName = None, as_json: AsJson = False
) -> None:
    """Evaluate a run on its validation data, or on data.valid=FILE. For a cross-validation, out of fold."""
    folders = folds.runs_in(run)
    from samerun.cli.predict import Runs, out_of_fold

    runs = Runs(folders, overrides or [], weights, recipe)
    with redirect_stdout(sys.stderr):
        results = out_of_fold(runs)[0] if folds.holds_folds(run) else runs.opened()[0].evaluate()
    show(json.dumps(results) if as_json else rows(results))


@app.command()
def predict(
    words: Annotated[
        list[str], typer.Argument(metavar="RUN [RUN ...] [KEY=VALUE ...]", help="Several are an ensemble.")
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="Where to write the predictions.")],
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="What to predict for.")] = None,
    template: Annotated[Path | None, typer.Option(metavar="FILE", help="A submission file to fill.")] = None,
    id_column: Annotated[
        str | None, typer.Option("--id", metavar="COLUMN", help="The column that the template shares with the data.")
    ] = None,
    procs: Annotated[int, typer.Option(metavar="N", min=1, help="Predict on this many processes.")] = 1,
    weights: Weights = None,
    recipe: RecipeName = None,
) -> None:
    """Write predictions for new data: labels in the order of its rows, masks, or generated images."""
    overrides = [word for word in words[1:] if "=" in word and not Path(word).is_dir()]
    folders = [folder for word in words if word not in overrides for folder in folds.runs_in(Path(word))]
    for given in filter(None, (data, template)):
        if given.exists() and out.exists() and out.samefile(given):
            raise ConfigError(
                f"--out {out} would overwrite the {'data' if given is data else 'template'}. Name another."
            )
    if id_column is not None and template is None:
        raise ConfigError("--id names a column of a template. Add --template FILE.")
    from samerun.cli.predict import Runs, predict_command

    runs = Runs(folders, overrides, weights, recipe)
    _run(functools.partial(predict_command, runs, data, out, template, id_column), procs)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR|FILE.gguf", help="A new or empty folder, or a GGUF file.")],
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="float32, bfloat16 or float16. By default as it was trained.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write only the adapter, and do not merge it.")] = False,
    weights: Weights = None,
    recipe: RecipeName = None,
) -> None:
    """Write a run's model as a folder with a model card, or as a GGUF file. Adapters are merged into it."""
    folder = existing_run(run)
    from samerun.experiments.export import Export
    from samerun.experiments.trained import TrainedRun

    Export(out, dtype, adapter).write(TrainedRun(folder, [], weights, recipe))
    show(f"Wrote {out}")


@app.command()
def chat(
    model: Model,
    overrides: Overrides = None,
    system: Annotated[
        str, typer.Option("--system", "--persona", metavar="TEXT", help="A system prompt or persona.")
    ] = "",
    speaker: Annotated[str | None, typer.Option(metavar="NAME", help="Who replies: one of data.reply_as.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest reply.")] = 200,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 takes the likeliest token.")] = 0.7,
    top_p: Annotated[float, typer.Option(metavar="P", min=0, max=1, help="Nucleus sampling threshold.")] = 0.9,
    top_k: Annotated[int, typer.Option(metavar="K", min=0, help="Sample from the K likeliest; 0 is all.")] = 0,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="Makes the replies reproducible.")] = None,
    weights: Weights = None,
    recipe: RecipeName = None,
) -> None:
    """Chat with a language model. From a pipe, it answers each line."""
    from samerun.cli.chat import chat_command
    from samerun.experiments.writer import Writer

    flags = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    keys = [f"sampling.{key}={value}" for key, value in flags.items() if value is not None]
    writer = Writer(model, [*keys, *(overrides or ())], weights, recipe)
    chat_command(writer, system, speaker)


@app.command()
def generate(
    model: Model,
    data: Annotated[Path, typer.Option(metavar="PROMPTS", help="Records with a prompt or a chat, or lines of text.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="JSON Lines: each record again, with its completion.")],
    overrides: Overrides = None,
    procs: Annotated[int, typer.Option(metavar="N", min=1, help="Generate on this many processes.")] = 1,
    weights: Weights = None,
    recipe: RecipeName = None,
) -> None:
    """Write a reply to each prompt in a file, or go on with the same job if it was stopped.

    Its keys are sampling.max_tokens, .temperature, .top_p, .top_k and .seed, and runtime.eval_batch_size.
    """
    is_another_format = out.suffix.lower() in (".json", ".csv", ".tsv", ".xlsx", ".parquet", ".gz")
    if is_another_format or (out.exists() and not out.is_file()):
        raise ConfigError(f"--out is written as JSON Lines, which {out} is not. Name a file such as replies.jsonl.")
    from samerun.cli.generate import generate_command

    _run(functools.partial(generate_command, model, overrides or [], weights, recipe, data, out), procs)


@app.command()
def check(
    source: Annotated[str, _SOURCE],
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(metavar="N", min=2, help="Updates in each trial.")] = 6,
    as_json: AsJson = False,
) -> None:
    """Test the promises on this model and data, in a few updates. Exits with 1 if one fails."""
    from samerun.cli.diagnose import check_command

    sys.exit(0 if check_command(source, overrides or [], steps, as_json) else 1)


@app.command()
def replay(
    run: Run,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="The update to look into.")],
    overrides: Overrides = None,
    recipe: RecipeName = None,
    as_json: AsJson = False,
) -> None:
    """Do one update of a run again, and show its samples, their losses and its gradients. The run is only read."""
    folder = existing_run(run)
    from samerun.cli.diagnose import replay_command

    replay_command(folder, step, overrides or [], recipe, as_json)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", help="Several are overlaid.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default report.html in the run or, for several, here.")
    ] = None,
) -> None:
    """Write a page with a run's curves, samples and settings, which works offline."""
    from samerun.tracking.report.page import write_report

    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out {out} is no .html file. Name one.")
    folders = [each for run in runs for each in folds.started_runs_in(run)]
    write_report(folders, out := out or (runs[0] if len(runs) == 1 else Path()) / "report.html")
    show(f"Wrote {out}")


@app.command()
def status(run: Run, as_json: AsJson = False) -> None:
    """Show how far a run has come, and whether it is alive."""
    from samerun.cli.status import format_status, status_of

    if folds.holds_folds(run):
        each = list(map(status_of, folds.started_runs_in(run)))
        show(json.dumps({"folds": each}) if as_json else "\n\n".join(map(format_status, each)))
    else:
        facts = status_of(existing_run(run))
        show(json.dumps(facts) if as_json else format_status(facts))


def main() -> None:
    sys.exit(reporting_errors(lambda: app(prog_name="samerun")))
