"""What a simulation gives: a model, its figures, its plots, and the folder that holds them."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.learners.catalogue import name_for
from clients.model.adapting import ADAPTED_FILE, adapted_text
from clients.model.model import MODEL_FILE, Model
from clients.run.plan import Plan
from clients.storage import csv_text, json_text
from clients.targets.terms import Terms
from clients.tasks.cohort import Cohort
from clients.tasks.task_file import task_content
from us130_app.data.partitions import Federation
from us130_app.evidence import analysis
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.evidence.evidence import Evidence, OutOfFold
from us130_app.evidence.findings import VERSIONS, Cost, Findings, History, Metrics, Point, RunLog
from us130_app.evidence.screening import screened
from us130_app.report import by_clinic, privacy
from us130_app.report.methods import methods
from us130_app.report.rows import row_words
from us130_app.runtime.federate import Run
from us130_app.simulation.describing import cohort_for_report
from us130_app.simulation.folder import FOLDER_VERSION, write_folder
from us130_app.simulation.guarantee import shared_patients, warnings_before_training
from us130_app.simulation.remarks import folds_advice, remarks, site_effects_advice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PERSONAL = (
    "this method keeps some layers at the clinics, so the global model has them as they were before training; "
    "judge it by each clinic's adapted model"
)


def _headline(evidence: Evidence) -> pd.DataFrame:
    lines = {title: figures for key, title in VERSIONS.items() if (figures := evidence.judgement.get(key))}
    target = evidence.model.task.target
    columns = {figure.name: figure.title for figure in target.terms.figures}
    balance = target.terms.balance
    columns |= {"recall": "recall", "precision": "precision"} if target.has_classes else {balance.name: balance.title}
    table = pd.DataFrame.from_dict(lines, orient="index")[list(columns)].rename(columns=columns).astype(float)
    return table.round(4) if analysis.can_judge(evidence.test) else table * np.nan


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    federation: Federation
    plan: Plan
    run: Run
    #: Here and in the rivals' scores, any out-of-fold rows come first, and then the test rows.
    scored: Scored
    #: By round, the global model's leading figure on the test rows; under folds, out of fold.
    course: dict[int, float]
    attack: str | None
    attackers: list[str]
    baselines: Baselines = field(default_factory=lambda: Baselines(None, {}, {}))
    #: The same run without its privacy, if it has any and was compared.
    unprotected: "Result | None" = None
    #: By clinic, the global model that was trained without it, if that was asked for.
    left_out: dict[str, Scored] = field(default_factory=dict)
    #: Under folds, each training row's risk by the adapted model of the other folds.
    adapted_out_of_fold: Array | None = None

    @property
    def model(self) -> Model:
        return self.run.model

    @property
    def _terms(self) -> Terms:
        return self.model.task.target.terms

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """Each exchange's report, with exact weights."""
        return self.run.exchanges

    @property
    def _training(self) -> list[dict[str, Any]]:
        lines = (self.rounds[number - 1] for number in self.run.record.training)
        return [line["report"] for line in lines if line["status"] == "ok"]

    def weights(self) -> pd.DataFrame:
        """One row a training round, one column a clinic. Empty cells where the rule has no weights."""
        lines = [{line["client_id"]: line["weight"] for line in report["clients"]} for report in self._training]
        return pd.DataFrame(lines, index=pd.RangeIndex(1, len(lines) + 1, name="round"), dtype=float)

    def _evidence_on(self, part: slice, rows: Cohort, homes: Array, out_of_fold: OutOfFold | None = None) -> Evidence:
        left_out = {name: scored.take(part) for name, scored in self.left_out.items()}
        scores = self.scored.take(part), self.baselines.take(part), left_out
        return Evidence(self.model, self.federation.readable, rows, homes, *scores, self.run.personal, out_of_fold)

    @cached_property
    def evidence(self) -> Evidence:
        """On the rows that the report judges by: the test rows, or under folds the training rows."""
        (rows, homes, fold), adapted = self.federation.judged, self.adapted_out_of_fold
        return self._evidence_on(slice(len(rows)), rows, homes, None if adapted is None else OutOfFold(fold, adapted))

    @cached_property
    def beside_the_folds(self) -> Evidence | None:
        """On the test rows, if there are both folds and test rows."""
        clinics = self.federation
        if not clinics.folds or not len(clinics.test):
            return None
        return self._evidence_on(slice(len(clinics.judged.rows), None), clinics.splits[-1].test, clinics.test_homes)

    @cached_property
    def _judged(self) -> Metrics:
        return self.evidence.metrics(self._log())

    @cached_property
    def metrics(self) -> Metrics:
        """The content of metrics.json. Its figures are of the test rows if there are any, and else out of fold."""
        metrics = self._judged.copy()
        if self.federation.folds:
            metrics["cross_validation"] = self.evidence.cross_validation()
        return {**metrics, **self.beside_the_folds.judgement} if self.beside_the_folds else metrics

    def out_of_fold(self) -> pd.DataFrame:
        """For each training row: its id, its `fold` from 1, its `clinic`, and the other folds' model's `probability`.

        Other kinds of outcome have `prediction` or `risk` in its place.

        >>> from us130_app import load, partition, simulate
        >>> clinics = partition(load("synthetic", rows=500), 2, folds=2)
        >>> simulate(clinics, rounds=1, baselines=False).out_of_fold().columns.tolist()
        ['encounter_id', 'fold', 'clinic', 'probability', 'trained_on']
        """
        if not self.federation.folds:
            raise InputError("this run has no folds; make its clinics with partition(..., folds=5)")
        (rows, homes, fold), risks = self.federation.judged, self.evidence.scored.probabilities
        columns = {self.model.task.row_id: rows.encounters, "fold": fold + 1, "clinic": homes}
        return pd.DataFrame(columns | {self._terms.prediction_column: risks}).assign(**self.model.mark)

    def cost(self) -> Cost:
        """What the training took: its rounds, exchanges, bytes and seconds."""
        return {
            "rounds": len(self._training),
            "exchanges": self.plan.exchanges,
            "bytes": self.run.bytes_sent,
            "seconds": round(self.run.seconds, 2),
        }

    def _log(self) -> RunLog:
        reasons = Counter(
            (line["client_id"], line["reason"])
            for report in self._training
            for line in report["clients"]
            if line["reason"]
        )
        warnings = [
            note for line in self.rounds if line["aggregator"] == "calibration" for note in line["report"]["notes"]
        ]
        judged, words = self.federation.judged, row_words(self._terms, bool(self.federation.folds))
        if self.evidence.scored.is_constant(judged.fold):
            same = f"every {words.row} the same {self._terms.prediction}"
            warnings.append(f"the global model gives {same}; give it more rows or rounds")
        warnings += [f"{name} has no model of its own: {cause}" for name, cause in self.baselines.failures.items()]
        if self.run.personal:
            warnings.append(_PERSONAL)
        if not analysis.can_judge(judged.rows):
            warnings.append(words.no_verdict)
        elif self.beside_the_folds and not analysis.can_judge(self.federation.test):
            warnings.append(row_words(self._terms, out_of_fold=False).no_verdict)
        remarks = Counter(note for report in self._training for line in report["clients"] for note in line["notes"])
        found = screened(self._training[-1], self.plan)
        return {
            "format_version": FOLDER_VERSION,
            "model": self.plan.model.name,
            "aggregator": self.plan.aggregator_name,
            "data": self.federation.describe(),
            "leaks": list(self.model.leaks),
            "attack": {"kind": self.attack, "clinics": self.attackers} if self.attack and self.attackers else None,
            "set_aside": [{"clinic": name, "reason": why, "rounds": count} for (name, why), count in reasons.items()],
            "suspects": found["suspects"],
            "screening": found["screening"],
            "failed_clinics": [{"clinic": name, "cause": cause} for name, cause in self.run.failures.items()],
            "weighting": self._training[-1]["weighting"],
            "best_round": self.run.record.best_round,
            "notes": [
                *dict.fromkeys(note for report in self._training for note in report["notes"]),
                *remarks,
                *self.run.notes,
                *self.run.device_notes(self.plan.spec.device),
                *warnings,
                *site_effects_advice(self.federation, self.plan),
            ],
            "warnings": warnings_before_training(self.federation, self.plan),
            "folds_advice": folds_advice(self.federation, self.plan),
            "cost": self.cost(),
            "devices": self.run.devices,
            "privacy": privacy.account(self.plan, self.run.record)
            | {"cost": self._cost_of_privacy()}
            | shared_patients(self.federation, self.plan),
        }

    def _cost_of_privacy(self) -> dict[str, Any] | None:
        if self.unprotected is None:
            return None

        def figures(result: Result) -> dict[str, Any]:
            quality = result.evidence.scored.figures(result.evidence.test)
            spent = {"bytes": result.run.bytes_sent, "seconds": round(result.run.seconds, 2)}
            shown = {figure.name: quality[figure.name] for figure in (self._terms.lead, self._terms.error)}
            return shown | {"exchanges": result.plan.exchanges} | spent

        own, other = figures(self), figures(self.unprotected)
        change = float(np.abs(self.scored.probabilities - self.unprotected.scored.probabilities).max())
        return {name: {"with": own[name], "without": other[name]} for name in own} | {"largest_change_in_risk": change}

    @property
    def points(self) -> list[Point]:
        """The `course`, as JSON values."""
        values = analysis.listed(self.course.values())
        return [
            {"round": number, self._terms.lead.name: value} for number, value in zip(self.course, values, strict=True)
        ]

    @cached_property
    def findings(self) -> Findings:
        """Everything that the report shows of this run."""
        weights = self.weights()
        history: History = {
            "seed": self.plan.seed,
            "options": self.plan.options | self.plan.aggregator.coordinators_options,
            "course": self.points,
            "validation": self.run.record.validation_curve(),
            "weights": {name: analysis.listed(weights[name]) for name in weights if weights[name].notna().any()},
        }
        findings = self.evidence.findings(self._judged, history)
        if tested := self.beside_the_folds:
            findings["on_test_rows"] = {**tested.judgement, **tested.on_all_rows()}
        return findings

    def by_clinic(self) -> pd.DataFrame:
        """Each version of the model on each clinic's own test patients, with 95% intervals.

        `gain` is the AUROC, or another outcome's leading figure, less that of the clinic's own model, and `verdict`
        puts it in words. Under folds, the patients are the clinic's training patients, out of fold.

        >>> from us130_app import load, partition, simulate
        >>> table = simulate(partition(load("synthetic", rows=500), 2), rounds=1).by_clinic()
        >>> table.loc["clinic_001", "verdict"].to_dict()["adapted"]
        'too few patients to tell'
        """
        return by_clinic.as_table(self._judged)

    def adapted(self, clinic: str) -> Model:
        """The global model, with any personal layers of this clinic, shifted to the clinic's own event rate."""
        return self.evidence.adapted(clinic)

    def methods(self) -> str:
        """A paragraph on how this run was made, to paste into a write-up."""
        return methods(self.findings)

    def table(self) -> pd.DataFrame:
        """Local, federated and pooled: on the test rows, or out of fold, or both if there are folds and test rows.

        Cells are empty if the rows are too few to judge by.
        """
        if (tested := self.beside_the_folds) is None:
            return _headline(self.evidence)
        return pd.concat([_headline(tested), _headline(self.evidence).rename(index="{}, out of fold".format)])

    def importance(self) -> pd.DataFrame:
        """By feature: how far the prediction moves, on average, when its values are shuffled."""
        return pd.DataFrame(self.findings["importance"])

    def effects(self) -> pd.DataFrame:
        """Of the model `exact`: each column's odds ratio, difference, rate ratio or hazard ratio, with intervals.

        >>> from clients import Number, Task
        >>> from us130_app import load, partition, simulate
        >>> task = Task([Number("age", centre=55, unit=10)], "died", kind="survival", time="days")
        >>> result = simulate(partition(load("synthetic", rows=300, task=task), 2), "exact", baselines=False)
        >>> result.effects().columns[:4].tolist()
        ['feature', 'hazard_ratio', 'ci_low', 'ci_high']
        """
        if not (estimated := self.model.effects_and_caveat()):
            exact = name_for("logistic-exact", self.model.task.target)
            raise InputError(f"only the model {exact} has standard errors; use it, or see importance()")
        return estimated[0]

    def odds_ratios(self) -> pd.DataFrame:
        """The `effects`, for a yes-or-no outcome."""
        if not self.model.task.target.has_classes:
            raise InputError(f"the effects on {self._terms.outcome} are {self._terms.effect.title}s; call effects()")
        return self.effects()

    def plot(self, kind: str = "course") -> "Figure":
        """One of: models, gain, adapted, roc, calibration, decision, recall, drivers, course, weights."""
        from us130_app.report.plots import draw

        return draw(kind, [self.findings])

    def save_plots(self, folder: str | Path, suffix: str = "png") -> list[Path]:
        """Writes each plot of the report as KIND.png, or as `svg` or `pdf`, for a slide. Returns the files."""
        from us130_app.report.plots import save_all

        return save_all([self.findings], Path(folder), suffix)

    def remarks(self) -> list[str]:
        """What a reader of the table must know."""
        return remarks(self._judged, self.weights().mean(), self.federation, self.model)

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"{self.metrics['model']} with {self.metrics['aggregator']}",
                self.table().to_string(na_rep="-"),
                *self.remarks(),
            ]
        )

    def _repr_html_(self) -> str:
        title = escape(f"{self.metrics['model']} with {self.metrics['aggregator']}")
        return f"<b>{title}</b>{self.table().to_html(na_rep='-')}" + "".join(
            f"<div>{escape(line)}</div>" for line in self.remarks()
        )

    def settings(self) -> dict[str, Any]:
        plan = self.plan
        return {
            name: self.metrics.get(name) for name in ("format_version", "model", "aggregator", "data", "attack")
        } | {
            "options": plan.options | plan.aggregator.coordinators_options,
            "task": task_content(self.model.task),
            **plan.spec.settings,
            "rounds": plan.rounds,
            "privacy": asdict(plan.privacy),
            "versions": {name: version(name) for name in ("flnet-aggregators", "FL-Net-Python-Tool-API", "numpy")},
        }

    def save(self, folder: str | Path) -> Path:
        """Write the run's folder, in place of any earlier run there. Returns the report's path."""
        from us130_app.report.page import render

        out, model = Path(folder), self.model
        rounds = {"format_version": FOLDER_VERSION, "synthetic": model.synthetic, "exchanges": self.rounds}
        model_text, personal = model.to_json(), {name: own.to_json() for name, own in self.run.personal.items()}
        texts = {
            MODEL_FILE: model_text,
            ADAPTED_FILE: adapted_text(model_text, self.evidence.shifts, personal),
            "settings.json": json_text(self.settings()),
            "metrics.json": json_text(self.metrics),
            "rounds.json": json_text(rounds),
            "importance.csv": csv_text(self.importance().assign(**model.mark)),
        }
        if self._terms.effects in self.findings:
            texts[f"{self._terms.effects}.csv"] = csv_text(self.effects().assign(**model.mark))
        page = render([self.findings], cohort=cohort_for_report(self.federation, self.plan.privacy))
        write_folder(out, texts | {"report.html": page})
        return out / "report.html"
