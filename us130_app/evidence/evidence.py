"""From a model, its rivals and the rows to the findings. The simulator and the tool both go this way."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import expit

from aggregators.kernels.devices import Array
from clients.model.adapting import intercept_shift, is_at_chance, log_odds, shift_of
from clients.model.model import Model
from clients.tasks.cohort import Cohort
from us130_app.data.giveaways import giveaways
from us130_app.evidence import analysis
from us130_app.evidence.analysis import Baselines, Scored
from us130_app.evidence.by_clinic import OwnPatients, mean_gain
from us130_app.evidence.findings import ByClinic, Findings, History, Metrics, RunLog


@dataclass(frozen=True, eq=False)
class Evidence:
    model: Model
    #: By clinic, its training rows.
    training: dict[str, Cohort]
    test: Cohort
    #: For each test row, its clinic; empty text if unknown.
    homes: Array
    scored: Scored
    baselines: Baselines
    #: By clinic, the global model that was trained without it.
    left_out: dict[str, Scored] = field(default_factory=dict)
    #: By clinic, its own model, if the method keeps some layers at the clinics.
    personal: dict[str, Model] = field(default_factory=dict)

    @cached_property
    def _training_risks(self) -> dict[str, Array]:
        return {name: self.model.probabilities(rows) for name, rows in self.training.items()}

    @cached_property
    def shifts(self) -> dict[str, float]:
        """By clinic, what adapts the global model to it, or its personal one. No test row has a part in that."""
        risks = self._training_risks | {
            name: own.probabilities(self.training[name]) for name, own in self.personal.items()
        }
        return {name: intercept_shift(risks[name], rows.labels) for name, rows in self.training.items()}

    def adapted(self, clinic: str) -> Model:
        return self.personal.get(clinic, self.model).shifted(shift_of(clinic, self.shifts))

    def _own_patients(self, clinic: str) -> OwnPatients:
        own, risks = self.homes == clinic, {}
        if local := self.baselines.local.get(clinic):
            risks["local"] = local.probabilities[own]
        risks["federated"] = self.scored.probabilities[own]
        personal = self.personal.get(clinic)
        unshifted = personal.probabilities(self.test.take(own)) if personal else risks["federated"]
        risks["adapted"] = expit(log_odds(unshifted) + self.shifts[clinic])
        if left_out := self.left_out.get(clinic):
            risks["left_out"] = left_out.probabilities[own]
        return OwnPatients.of(risks, self.test.take(own))

    def _is_at_chance(self, clinic: str) -> bool:
        """A model may have learnt the training rows by heart, and the test rows may be too few, so both are asked."""
        own = self.homes == clinic
        on_test_rows = is_at_chance(self.scored.probabilities[own], self.test.labels[own])
        return on_test_rows or is_at_chance(self._training_risks[clinic], self.training[clinic].labels)

    def _by_clinic(self) -> ByClinic:
        clinics = {name: self._own_patients(name) for name in self.training}
        versions = ("federated", "left_out") if self.left_out else ("federated",)
        return {
            "by_clinic": {
                name: {version: own.figures(version) for version in own.samples} for name, own in clinics.items()
            },
            "mean_gain": {version: mean_gain(list(clinics.values()), version) for version in versions},
            "homes_known": not set(self.homes).isdisjoint(clinics),
            "at_chance": [name for name in clinics if self._is_at_chance(name)],
        }

    def _flawed_local(self) -> dict[str, str]:
        flaws = {}
        for name, local in self.baselines.local.items():
            if np.ptp(local.probabilities) == 0:
                flaws[name] = "gives every row the same risk"
            elif np.ptp(self.training[name].labels) == 0:
                flaws[name] = "saw only one outcome in training"
        return flaws

    def metrics(self, log: RunLog) -> Metrics:
        return {
            **log,
            **analysis.headline(self.scored, self.baselines, self.test.labels),
            **self._by_clinic(),
            "giveaways": giveaways(Cohort.joined(list(self.training.values()))),
            "flawed_local": self._flawed_local(),
        }

    def findings(self, metrics: Metrics, history: History) -> Findings:
        sizes = {name: len(rows) for name, rows in self.training.items()}
        on_all_rows = analysis.analyse(self.scored, self.baselines, self.test, sizes, self.homes)
        drivers = analysis.drivers(self.model, self.test)
        return {
            **metrics,
            **history,
            **on_all_rows,
            **drivers,
            "seeds": [],
            "seeds_keep_clinics": True,
            "standing": None,
        }
