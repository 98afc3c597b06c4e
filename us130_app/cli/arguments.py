"""The `us130` command's arguments. The work, and its slow imports, are in the modules beside this one."""

import errno
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from clients.run.settings import SETTINGS, Setting, listing_settings
from us130_app.choices import ATTACKS, PARTITIONS

app = typer.Typer(
    help="Federated risk models, on US-130 or a table of your own, through the FL-Net SDK. Not for clinical use.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

Data = Annotated[
    str | None,
    Option(
        metavar="PATH|uci|synthetic",
        help="A CSV, .xlsx or zip, or a folder with one file a clinic. 'uci' downloads the real data once. "
        "[default: $US130_DATA, else that download, else synthetic]",
    ),
]
TaskOption = Annotated[
    str | None,
    Option(
        "--task",
        metavar="task.toml|MODULE:TASK",
        help="The features and the outcome: a file from `us130 new-task`, or a Task in your code. [default: US-130]",
    ),
]
TestData = Annotated[str | None, Option(metavar="PATH", help="Test on these rows, and train on all of --data.")]
Clinics = Annotated[int | None, Option(min=1, help="Simulated clinics. [default: 5, or the sites or files]")]
Partition = Annotated[str | None, Option(help=f"{', '.join(PARTITIONS)}. [default: iid, or the sites or files]")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same clinics and the same model.")]
Options = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE", help="An option of the aggregator (trim=2) or the clients (client.lr=0.1). Repeatable."
    ),
]
Attackers = Annotated[int | None, Option(min=0, help="Make the first N clinics faulty.")]
Attack = Annotated[str | None, Option(help=f"Their fault: {', '.join(ATTACKS)}.")]
Folds = Annotated[
    int | None,
    Option(metavar="K", help="Score every patient once, out of fold, and train the saved model on all rows."),
]
LeaveOneOut = Annotated[
    bool, Option("--leave-one-out", help="Also train without each clinic, to see what a newcomer would get.")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Replaces an earlier run there. [default: a new folder in runs/]")
]
PolicyFile = Annotated[
    Path | None, Option(metavar="FILE.toml", help="A clinic's floor of privacy. Settings left out take its values.")
]


def _given(**flags: Any) -> dict[str, Any]:
    """Only the flags that were used, since a policy fills in the others."""
    return {name: value for name, value in flags.items() if value is not None and value is not False}


def _module(name: str) -> Any:
    return import_module(f"us130_app.cli.{name}")


def _scenario(
    data: str | None, test: str | None, clinics: int | None, scheme: str | None, task: str | None, **more: Any
) -> Any:
    return _module("scenario").Scenario(data, test, clinics, scheme, _module("code").chosen_task(task), **more)


def _flag(name: str, setting: Setting) -> Any:
    return Annotated[setting.kind, Option(f"--{name.replace('_', '-')}", help=setting.about.help)]


#: Gives a command a flag for each of the run's settings.
_with_settings = partial(listing_settings, annotation=_flag)


@app.command()
@_with_settings
def run(
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="logistic (or linear), svm, mlp, logistic-exact (or exact), forest or boosting; or your own, as "
            "module:attribute. [default: the first that fits the task]",
        ),
    ] = None,
    aggregator: Annotated[
        str | None,
        Option(metavar="NAME", help="A name from `us130 list`, or module:attribute. [default: the model's own]"),
    ] = None,
    option: Options = None,
    prox_mu: Annotated[float | None, Option(help="FedProx: how hard clients are pulled to the global model.")] = None,
    data: Data = None,
    task: TaskOption = None,
    test_data: TestData = None,
    clinics: Clinics = None,
    partition: Partition = None,
    attackers: Attackers = None,
    attack: Attack = None,
    baselines: Annotated[bool, Option(help="Also train the pooled model and each clinic's own.")] = True,
    leave_one_out: LeaveOneOut = False,
    folds: Folds = None,
    policy: PolicyFile = None,
    out: Out = None,
    **settings: Any,
) -> None:
    """Train one model: federated, pooled and at each clinic alone."""
    settings = _given(**settings, policy=policy)
    scenario = _scenario(data, test_data, clinics, partition, task, folds=folds)
    options = (option or []) + ([] if prox_mu is None else [f"client.prox_mu={prox_mu}"])
    _module("running").run(
        scenario, model, aggregator, options, attackers, attack, baselines, leave_one_out, out, **settings
    )


@app.command()
@_with_settings
def compare(
    models: Annotated[
        list[str] | None, Option(metavar="A,B", help="Names or module:attribute. [default: all that fit the task]")
    ] = None,
    aggregators: Annotated[
        list[str] | None,
        Option(
            metavar="A,B",
            help="Names or module:attribute, each on every model that it fits. [default: each model's own]",
        ),
    ] = None,
    option: Options = None,
    data: Data = None,
    task: TaskOption = None,
    test_data: TestData = None,
    clinics: Clinics = None,
    partition: Partition = None,
    seeds: Annotated[
        int, Option(min=1, metavar="N", help="Repeat with N seeds, from --seed on, to show the spread.")
    ] = 1,
    attackers: Attackers = None,
    attacks: Annotated[
        list[str] | None,
        Option("--attack", "--attacks", metavar="A,B", help=f"Their faults, each in turn: none, {', '.join(ATTACKS)}."),
    ] = None,
    leave_one_out: LeaveOneOut = False,
    folds: Folds = None,
    out: Out = None,
    **settings: Any,
) -> None:
    """Which model is best, and is the global model better? Answers in one HTML report."""
    scenario = _scenario(data, test_data, clinics, partition, task, folds=folds)
    _module("comparing").compare(
        scenario, models, aggregators, option or [], seeds, attackers, attacks, leave_one_out, out, **settings
    )


@app.command()
@_with_settings
def tune(
    model: Annotated[
        str | None, Option(metavar="NAME", help="A name from `us130 list`, or module:attribute. [default: as for run]")
    ] = None,
    aggregator: Annotated[str | None, Option(metavar="NAME", help="The same. [default: the model's own]")] = None,
    option: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="The values to try, such as l2=3,30,300 or client.lr=0.1,0.3. Repeatable."),
    ] = None,
    rounds: Annotated[str | None, Option(metavar="A,B", help="The rounds to try. [default: the model's own]")] = None,
    folds: Annotated[int, Option(metavar="K", help="Into how many folds the training rows are cut.")] = 4,
    data: Data = None,
    task: TaskOption = None,
    test_data: Annotated[
        str | None, Option(metavar="PATH", help="The test rows for the printed `run`. All of --data is then tuned on.")
    ] = None,
    clinics: Clinics = None,
    partition: Partition = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Gets tuning.csv. [default: a new folder in runs/]")] = None,
    **settings: Any,
) -> None:
    """Try settings on folds of the training rows. It never reads a test row."""
    scenario = _scenario(data, test_data, clinics, partition, task)
    _module("tuning").tune(scenario, task, model, aggregator, option or [], rounds, folds, out, **settings)


@app.command()
def predict(
    model: Annotated[Path, Option(metavar="DIR", help="The folder that `run` wrote.")],
    data: Annotated[str, Option(metavar="PATH", help="Rows to score; they need no outcome.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="Gets one row for each input row, in order.")],
    task: Annotated[
        str | None, Option(metavar="MODULE:TASK", help="The model's task. Needed only if it has derived features.")
    ] = None,
    module: Annotated[
        str | None, Option(metavar="MODULE:NET", help="The model's code. Needed only for your own network or learner.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add the features that raise and lower each row's risk.")
    ] = False,
    clinic: Annotated[
        str | None, Option(metavar="NAME", help="Use the model as this clinic adapted it. [default: the global one]")
    ] = None,
) -> None:
    """Give each row its risk."""
    _module("commands").predict(model, data, out, task, module, explain=explain, clinic=clinic)


@app.command()
def split(
    out: Annotated[Path, Option(metavar="DIR", help="Gets clinic_001.csv, clinic_002.csv, ...")],
    data: Data = None,
    task: TaskOption = None,
    clinics: Annotated[int | None, Option(min=1, help="Files to write. [default: 5, or one a site]")] = None,
    partition: Annotated[str | None, Option(help=f"{', '.join(PARTITIONS)}. [default: iid, or the sites]")] = None,
    seed: Seed = 0,
    holdout: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Gets a fifth of the patients, whom no clinic gets: for `score`.")
    ] = None,
) -> None:
    """Deal one table out to one CSV a clinic."""
    _module("commands").split(data, clinics, partition, seed, out, task, holdout)


@app.command()
def score(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="The teams' run folders.")],
    test_data: Annotated[str, Option(metavar="FILE", help="Rows that no team has seen, as from `split --holdout`.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets leaderboard.csv and leaderboard.html.")],
    task: Annotated[
        list[str] | None,
        Option(
            metavar="MODULE:TASK|task.toml",
            help="A team's task with derived features, which is run; repeatable. A task file fixes the outcome.",
        ),
    ] = None,
    module: Annotated[
        list[str] | None,
        Option(metavar="MODULE:NET", help="A team's own network or learner, which is run. Repeatable."),
    ] = None,
) -> None:
    """Rank teams' saved runs on the same test patients."""
    _module("scoring").score(runs, test_data, out, task or [], module or [])


@app.command()
def describe(
    out: Annotated[Path, Option(metavar="DIR", help="Gets cohort.html, cohort.csv and cohort.json.")],
    data: Data = None,
    task: TaskOption = None,
    test_data: TestData = None,
    clinics: Clinics = None,
    partition: Partition = None,
    seed: Seed = 0,
    secure: Annotated[bool, Option("--secure", help=SETTINGS["secure"].about.help)] = False,
    epsilon: Annotated[
        float | None, Option(help="Differential privacy for each patient. Smaller is more private.")
    ] = None,
    delta: Annotated[float | None, Option(help=SETTINGS["delta"].about.help)] = None,
    option: Annotated[list[str] | None, Option(metavar="min_cell=N", help="Merge levels of under N patients.")] = None,
) -> None:
    """Write the cohort table, clinic by clinic."""
    scenario = _scenario(data, test_data, clinics, partition, task)
    _module("describing").describe(scenario, out, option or [], seed=seed, secure=secure, epsilon=epsilon, delta=delta)


@app.command("new-task")
def new_task(
    data: Annotated[str, Option(metavar="PATH", help="A sample of the table, with its outcome.")],
    outcome: Annotated[
        str, Option(metavar="COLUMN", help="What to predict. For survival, whether the event happened.")
    ],
    out: Annotated[Path, Option(metavar="FILE.toml", help="The task file. It must not exist yet.")] = Path("task.toml"),
    positive: Annotated[
        list[str] | None, Option(metavar="VALUE", help="A value that means yes. Repeatable. [default: 1, yes, true]")
    ] = None,
    kind: Annotated[
        str,
        Option("--kind", metavar="KIND", help="binary (yes or no), continuous, count or survival (time to an event)."),
    ] = "binary",
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="For survival: the time until the event, or until last seen.")
    ] = None,
    exposure: Annotated[
        str | None, Option(metavar="COLUMN", help="For a count: the time at risk, if rows differ in that.")
    ] = None,
    site: Annotated[
        str | None, Option(metavar="COLUMN", help="Names each row's hospital, and makes the clinics.")
    ] = None,
    patient: Annotated[str | None, Option(metavar="COLUMN", help="Tells which rows are one patient's.")] = None,
    split: Annotated[
        str | None, Option(metavar="COLUMN", help="Says train or test. [default: a fifth is held out]")
    ] = None,
    features: Annotated[
        list[str] | None, Option(metavar="A,B", help="The columns to learn from. [default: all that can be]")
    ] = None,
) -> None:
    """Draft a task file for a table of your own."""
    columns = {"site": site, "patient": patient, "split": split, "time": time, "exposure": exposure}
    _module("drafting").new_task(data, outcome, kind, positive or [], features or [], out, **columns)


@app.command("list")
def list_(
    name: Annotated[str | None, Argument(help="An aggregator or a model, to see its options.")] = None,
) -> None:
    """Show the models, aggregators, partitions and attacks."""
    _module("commands").show(name)


@app.command()
def check(
    target: Annotated[
        str, Argument(metavar="MODULE:ATTRIBUTE", help="Your aggregator, its class, a rule or a Method.")
    ],
    examples: Annotated[int, Option(min=1, help="Random cases for each property.")] = 150,
    model: Annotated[str, Option(help="For a Method: the model that it is tried on.")] = "logistic",
) -> None:
    """Try to spoil an aggregator's rounds with bad payloads."""
    raise typer.Exit(0 if _module("checking").check(target, examples, model) else 1)


@app.command("new-tool")
def new_tool(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    task: TaskOption = None,
    models: Annotated[
        list[str] | None,
        Option("--model", "--models", metavar="A,B", help="Names or module:attribute; the first is the default."),
    ] = None,
    aggregators: Annotated[
        list[str] | None, Option("--aggregator", "--aggregators", metavar="A,B", help="The same for aggregators.")
    ] = None,
    option: Options = None,
    cuda: Annotated[
        bool,
        Option("--cuda", help="Put torch's CUDA build into the image: gigabytes larger. The platform gives no GPU."),
    ] = False,
    secure: Annotated[bool, Option("--secure", help="Write a policy.toml that allows only secure runs.")] = False,
    epsilon: Annotated[
        float | None, Option(help="Write one that allows no run with a larger epsilon, or none.")
    ] = None,
    delta: Annotated[float | None, Option(help=SETTINGS["delta"].about.help)] = None,
    policy: Annotated[Path | None, Option(metavar="FILE.toml", help="Give the tool this policy.")] = None,
) -> None:
    """Write an FL-Net tool that the platform can build as it is, with copies of your own files."""
    privacy = _given(secure=secure, epsilon=epsilon, delta=delta, policy=policy)
    _module("commands").new_tool(folder, cuda, task, models or [], aggregators or [], option or [], **privacy)


def _describe(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}; free some space, or write to another disk"
    if error.errno == errno.EBUSY:
        return f"{cause}; try again, or choose another folder"
    return f"{cause}; check the path and its permissions, and close the file in other programs"


def main() -> None:
    """Errors that the user can fix are one line: exit code 2 for bad input, 1 for a run that failed."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="us130", standalone_mode=False))
    except Exception as error:
        from us130_app.cli.terminal import say

        kind = type(error).__name__
        if hasattr(error, "format_message"):
            message, code = f"{error.format_message()} See --help.", 2
        elif kind in ("InputError", "PolicyError", "RunError"):
            message, code = str(error), 1 if kind == "RunError" else 2
        elif isinstance(error, OSError):
            message, code = _describe(error), 2
        elif kind in ("ValidationError", "SettingsError") and "aggregators" not in sys.modules:
            message, code = (
                f"the FL-Net SDK cannot read a setting in .env or the environment; correct it: {error}",
                2,
            )
        else:
            raise
        say(f"us130: {message}", stderr=True)
        sys.exit(code)
