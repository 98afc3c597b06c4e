"""From a model, its rivals and the rows to the findings. The simulator and the tool both go this way."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.model.adapting import shift_of
from clients.model.model import Model
from clients.targets.base import Target
from clients.tasks.cohort import Cohort
from us130_app.data.giveaways import giveaways
from us130_app.evidence import analysis
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.evidence.by_clinic import OwnPatients, mean_gain
from us130_app.evidence.fairness import fairness
from us130_app.evidence.findings import Analysis, ByClinic, Findings, History, Judgement, Metrics, RunLog


@dataclass(frozen=True, eq=False)
class OutOfFold:
    """What else is known of rows that were each scored by the models of the other folds."""

    #: Each row's fold.
    fold: Array
    #: Each row's risk, as its clinic adapted that fold's model on that fold's training rows.
    adapted: Array


@dataclass(frozen=True, eq=False)
class Evidence:
    model: Model
    #: By clinic, its training rows.
    training: dict[str, Cohort]
    #: The rows that were scored. Under folds these are the training rows, and `model` scored none of them.
    test: Cohort
    #: For each test row, its clinic; empty text if unknown.
    homes: Array
    scored: Scored
    baselines: Baselines
    #: By clinic, the global model that was trained without it.
    left_out: dict[str, Scored] = field(default_factory=dict)
    #: By clinic, its own model, if the method keeps some layers at the clinics.
    personal: dict[str, Model] = field(default_factory=dict)
    out_of_fold: OutOfFold | None = None

    @property
    def _target(self) -> Target:
        return self.model.task.target

    @cached_property
    def _training_risks(self) -> dict[str, Array]:
        return {name: self.model.predictions(rows) for name, rows in self.training.items()}

    @cached_property
    def shifts(self) -> dict[str, float]:
        """By clinic, what adapts the global model to it, or its personal one. No test row has a part in that."""
        risks = self._training_risks | {
            name: own.predictions(self.training[name]) for name, own in self.personal.items()
        }
        return {name: self._target.shift(risks[name], rows.outcomes) for name, rows in self.training.items()}

    def adapted(self, clinic: str) -> Model:
        return self.personal.get(clinic, self.model).shifted(shift_of(clinic, self.shifts))

    @cached_property
    def adapted_risks(self) -> Array:
        """Each scored row's risk, by the model that is adapted to its clinic."""
        if self.out_of_fold:
            return self.out_of_fold.adapted
        risks = self.scored.probabilities.astype(float)
        for clinic, shift in self.shifts.items():
            own = self.homes == clinic
            if personal := self.personal.get(clinic):
                risks[own] = Scored.of(personal, self.test.take(own)).probabilities
            outcomes = self.test.outcomes.take(own)
            risks[own] = self._target.predicted(self._target.scores_of(risks[own], outcomes) + shift, outcomes)
        return risks

    def _own_patients(self, clinic: str) -> OwnPatients:
        own, risks = self.homes == clinic, {}
        if local := self.baselines.local.get(clinic):
            risks["local"] = local.probabilities[own]
        risks["federated"] = self.scored.probabilities[own]
        risks["adapted"] = self.adapted_risks[own]
        if left_out := self.left_out.get(clinic):
            risks["left_out"] = left_out.probabilities[own]
        return OwnPatients.of(risks, self.test.take(own))

    def _is_at_chance(self, clinic: str) -> bool:
        """A model may have learnt the training rows by heart, and the test rows may be too few, so both are asked."""
        own = self.homes == clinic
        on_test_rows = self._target.is_at_chance(self.scored.probabilities[own], self.test.outcomes.take(own))
        return on_test_rows or self._target.is_at_chance(self._training_risks[clinic], self.training[clinic].outcomes)

    def _by_clinic(self) -> ByClinic:
        clinics = {name: self._own_patients(name) for name in self.training}
        versions = ["federated", *(["left_out"] if self.left_out else [])]
        if self._target.centre_and_unit:  # a shift changes how much of a number is explained, but changes no ranking
            versions.append("adapted")
        return {
            "by_clinic": {
                name: {version: own.figures(version) for version in own.samples} for name, own in clinics.items()
            },
            "mean_gain": {version: mean_gain(list(clinics.values()), version) for version in versions},
            "homes_known": not set(self.homes).isdisjoint(clinics),
            "at_chance": [name for name in clinics if self._is_at_chance(name)],
        }

    def _flawed_local(self) -> dict[str, str]:
        flaws, fold = {}, self.out_of_fold.fold if self.out_of_fold else np.zeros(len(self.test))
        for name, local in self.baselines.local.items():
            if local.is_constant(fold):
                flaws[name] = f"gives every row the same {self._target.terms.prediction}"
            elif not self._target.varies(self.training[name].outcomes):
                flaws[name] = "saw only one outcome in training"
        return flaws

    @cached_property
    def judgement(self) -> Judgement:
        risks = self.scored.probabilities
        return {
            "kind": self.model.task.kind,
            **analysis.headline(self.scored, self.baselines, self.test),
            **self._by_clinic(),
            "fairness": fairness(risks, risks >= self.scored.threshold, self.test),
        }

    def cross_validation(self) -> dict[str, Any]:
        """For metrics.json: the global model's figures, and beside them all else of the judgement."""
        assert self.out_of_fold
        fold, lead = self.out_of_fold.fold, self._target.terms.lead.name
        by_fold = [self.scored.figures(self.test, fold == one)[lead] for one in np.unique(fold)]
        return {**self.judgement["federated"], "folds": len(by_fold), f"{lead}_by_fold": by_fold, **self.judgement}

    def on_all_rows(self) -> Analysis:
        sizes = {name: len(rows) for name, rows in self.training.items()}
        return analysis.analyse(self.scored, self.baselines, self.test, sizes, self.homes)

    def metrics(self, log: RunLog) -> Metrics:
        return {
            **log,
            **self.judgement,  # type: ignore[typeddict-item]  # mypy misses `cross_validation`, which is optional
            "giveaways": giveaways(Cohort.joined(list(self.training.values()))),
            "flawed_local": self._flawed_local(),
        }

    def findings(self, metrics: Metrics, history: History) -> Findings:
        drivers = analysis.drivers(self.model, self.test)
        return {
            **metrics,
            **history,
            **self.on_all_rows(),
            **drivers,  # type: ignore[typeddict-item]  # mypy misses `on_test_rows`, which is optional
            "seeds": [],
            "seeds_keep_clinics": True,
            "standing": None,
        }
