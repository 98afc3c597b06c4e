"""The shape of what is known about one run. These are plain JSON values: metrics.json and report.json hold them."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from clients.targets.base import Target
from clients.targets.catalogue import TARGETS
from clients.targets.terms import Terms

#: By name, such as `auroc`. None stands for a figure that the rows cannot give.
Figures = dict[str, float | None]
#: The models that are compared on all test rows, with their titles.
VERSIONS = {"local_mean": "local (mean)", "federated": "federated", "pooled": "pooled"}


def target_of(run: Mapping[str, Any]) -> type[Target]:
    """The kind of outcome that some findings are about."""
    return TARGETS[run.get("kind", "binary")]


def terms_of(run: Mapping[str, Any]) -> Terms:
    return target_of(run).terms


class Interval(TypedDict):
    """A figure, and its 95% interval."""

    value: float
    low: float
    high: float


#: By figure. None where there are too few patients to tell.
Intervals = dict[str, Interval | None]


class Attack(TypedDict):
    kind: str
    clinics: list[str]


class SetAside(TypedDict):
    clinic: str
    reason: str
    rounds: int


class Cost(TypedDict):
    rounds: int
    exchanges: int
    seconds: float
    #: Only the simulator sees everyone's traffic.
    bytes: NotRequired[int]


class Screened(TypedDict):
    #: The clinics that screening has named.
    suspects: list[str]
    #: None if no round was screened. Else `mode`, `clinics`, `rounds`, each of the `suspects` in full, the names of
    #: the `unchecked` columns, whether the task has `rates`, and in the tool the clinic's `own_id`.
    screening: dict[str, Any] | None


class RunLog(Screened):
    """What the simulator, or one clinic's tool, saw of the run."""

    format_version: NotRequired[int]
    model: str
    aggregator: str
    #: As `Federation.describe` gives it. The tool has only `synthetic`, `unreadable`, `rows_left_out` and `notes`.
    data: dict[str, Any]
    leaks: NotRequired[list[str]]
    attack: Attack | None
    set_aside: list[SetAside]
    failed_clinics: NotRequired[list[dict[str, str]]]
    weighting: str
    #: With early stopping, the round whose model was kept.
    best_round: int | None
    notes: list[str]
    #: What the simulator warned of before training.
    warnings: NotRequired[list[str]]
    #: The simulator's sentence on whether folds would answer a clinic that has no answer.
    folds_advice: NotRequired[str | None]
    cost: Cost
    #: In a simulation: under "training" and "aggregation", the devices that did the arithmetic.
    devices: NotRequired[dict[str, list[str]]]
    #: As `privacy.account` gives it.
    privacy: dict[str, Any]


class Headline(TypedDict):
    """On all test rows. `local_mean` is the mean of the local models' figures, not the figure of their mean."""

    local_mean: Figures | None
    federated: Figures
    pooled: Figures | None
    local: dict[str, Figures]


#: One version of the model, on one clinic's own test patients. It has the target's leading figure, its error and its
#: balance by name, such as `auroc`, `brier` and `observed_expected`; the same as `intervals`; and in `against_local`
#: the first two less those of the clinic's own model.
AtClinic = dict[str, Any]


class ByClinic(TypedDict):
    #: By clinic, and then by version: `local`, `federated`, `adapted` and `left_out`.
    by_clinic: dict[str, dict[str, AtClinic]]
    #: For `federated` and `left_out`, the mean gain in the leading figure, of the clinics that have patients enough.
    mean_gain: Intervals
    #: False if nothing says which clinic any test row belongs to.
    homes_known: bool
    #: The clinics on whose rows the global model is no better than chance.
    at_chance: list[str]


class Contrast(TypedDict):
    """One figure in a group, and among everyone else."""

    group: float
    others: float
    #: For recall the difference, and for observed over expected the ratio. It is widened for the number of groups.
    contrast: Interval
    #: For recall, only if the group's is the lower.
    beyond_chance: bool


#: By figure: the target's balance, and for a yes-or-no outcome `recall` too.
GroupContrasts = dict[str, Contrast]


class Fairness(TypedDict):
    """Of the global model."""

    #: The worst-served group; None if no group has a lower recall than everyone else, or clearly misjudged risks.
    worst: str | None
    #: What shows it: `recall`, or the name of the target's balance.
    figure: str
    beyond_chance: bool
    groups: dict[str, GroupContrasts]


class Judgement(Headline, ByClinic):
    """The figures on one set of rows: the test rows, or the training rows out of fold."""

    #: Of the outcome.
    kind: str
    #: None if no group can be compared with everyone else.
    fairness: Fairness | None


class Metrics(RunLog, Judgement):
    """The content of metrics.json."""

    #: Under folds: the global model's `Figures` out of fold, `folds`, `auroc_by_fold`, and a whole `Judgement`.
    cross_validation: NotRequired[dict[str, Any]]
    #: A sentence for each feature that gives the outcome away in the training rows.
    giveaways: list[str]
    #: By clinic, why its own model is no fair rival, as the rest of a sentence about that model.
    flawed_local: dict[str, str]


#: A `round`, and the leading figure after it, by name.
Point = dict[str, Any]


class History(TypedDict):
    """How the model came about."""

    seed: int
    options: dict[str, Any]
    course: list[Point]
    #: With early stopping: for each `round`, the mean `loss` on the validation patients.
    validation: list[dict[str, float]]
    #: By clinic, its weight in each round.
    weights: dict[str, list[float | None]]


class ClinicLine(TypedDict):
    clinic: str
    #: Its training rows.
    rows: int
    #: The global model's leading figure less this clinic's model's, on all test rows. `by_clinic` says who gains.
    gain: Interval | None
    own_patients: Figures


class Analysis(TypedDict):
    """On all test rows. The dicts are by version."""

    resamples: int
    too_few_rows: bool
    compared: dict[str, Figures]
    #: The leading figure. It also stands under its own name, such as `auroc`.
    lead: Intervals
    #: The global model's figures, less this version's.
    differences: dict[str, Intervals]
    #: Each has `group`, `feature` and `suppressed`; unless that is true, also `rows` and each version's figures.
    groups: list[dict[str, Any]]
    #: The features that have two groups large enough to compare. Only these count in the gap between groups.
    compared_by: list[str]
    clinics: list[ClinicLine]
    #: Pairs of what was predicted and what was observed.
    calibration: dict[str, list[list[float]]]
    #: The rest is for a yes-or-no outcome. The slope is the global model's.
    calibration_slope: NotRequired[Interval | None]
    #: Net benefit, with `thresholds` and `everyone` beside the versions.
    decision: NotRequired[dict[str, list[float]]]
    #: Recall, with `false_positive_rates` beside the versions.
    roc: NotRequired[dict[str, list[float]]]


class Drivers(TypedDict):
    """An exact model adds its effects and their caveat, under the keys that `effect_keys` gives."""

    kind: str
    task: dict[str, Any]
    importance: list[dict[str, Any]]
    leak: str | None


def effect_keys(terms: Terms) -> tuple[str, str]:
    """Such as `odds_ratios` and `odds_ratio_caveat`."""
    return terms.effects, f"{terms.effect.name}_caveat"


class Seed(TypedDict):
    """On all test rows, under one seed. The first figures are the leading one of each version."""

    seed: int
    local: dict[str, float]
    federated: float
    pooled: float | None
    #: The rest is of the global model.
    others: Figures
    #: Only if there are both folds and test rows. The other figures are then out of fold.
    tested: NotRequired[float | None]
    course: list[Point]
    cost: Cost


class Standing(TypedDict):
    """One run among several. Each figure is a mean over the seeds, and each interval includes their spread."""

    #: The leading figure.
    value: float
    #: Whether that is the highest among the runs under its attack.
    is_best: bool
    #: Its value less that of the best, and less that of the first run that has a standing.
    versus_best: Interval | None
    versus_first: Interval | None


class OnTestRows(Judgement, Analysis):
    """The saved model and its rivals on the rows that the user set apart."""


class Findings(Metrics, History, Analysis, Drivers):
    """Everything that the report shows of one run. Under folds, its figures are out of fold."""

    #: Only if there are both folds and test rows.
    on_test_rows: NotRequired[OnTestRows]
    #: Only a comparison fills these.
    seeds: list[Seed]
    seeds_keep_clinics: bool
    standing: Standing | None
