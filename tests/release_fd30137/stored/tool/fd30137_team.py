"""Code of a team, written as the docs of the release say. The stored models and the stored tool were made from it."""

import numpy as np
import torch
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

from aggregators import DenseAggregator, Options
from clients import US130, Category, Learner, Number, Predictor, Task


def shock_index(rows):
    return {"shock": rows["pulse"] / rows["pressure"]}


TASK = Task(
    [
        Number("age", centre=60, unit=12),
        Number("lactate", "lactate in mmol/L", 2, 1, missing=[-9]),
        Number("visits", log=True),
        Number("pulse", centre=85, unit=15),
        Category("sex", ["female", "male"], spellings={"female": ["F"], "male": ["M"]}),
        Category("stage", ["early", "middle", "late"], "stage of disease", ordered=True),
    ],
    "died",
    patient="mrn",
    site="hospital",
    split="part",
    row_id="stay",
).adding(Number("shock", centre=0.7, unit=0.2), derive=shock_index, reads=[Number("pressure", centre=120, unit=15)])


def all_visits(rows):
    return {"all_visits": rows["number_inpatient"] + rows["number_emergency"]}


READMISSION = US130.without("race").adding(Number("all_visits", centre=1, unit=2), derive=all_visits)


class Plain(nn.Module):
    def __init__(self, n_inputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(n_inputs, 6), nn.Tanh(), nn.Linear(6, 2))

    def forward(self, rows):
        return self.layers(rows)


class Embedded(nn.Module):
    def __init__(self, n_inputs, levels):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 2) for count in levels)
        width = n_inputs + 2 * len(levels)
        self.layers = nn.Sequential(nn.Linear(width, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, numbers, categories):
        embedded = [embedding(categories[:, place]) for place, embedding in enumerate(self.embeddings)]
        return self.layers(torch.cat([numbers, *embedded], dim=1))

    def local_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5, weight_decay=0.01)


RIDGE = LogisticRegression(C=0.3, tol=1e-8)
WOODS = RandomForestClassifier(20, min_samples_leaf=25)


class Direction(Predictor):
    weights: np.ndarray
    bias: float

    def log_odds(self, cohort):
        return cohort.design() @ self.weights + self.bias


class Centroids(Learner):
    """Scores a row by how far it lies along the line between the two outcomes' mean rows."""

    name = "fd30137-centroids"
    default_aggregator, families, default_rounds = "sum", ("sums",), 1
    predictor_kind = Direction

    def payload(self):
        classes = np.eye(2)[self.cohort.labels]
        return {"sums": {"counts": classes.sum(axis=0), "totals": classes.T @ self.cohort.design().astype(float)}}

    def receive(self, reply):
        self.means = reply["sums"]["totals"] / reply["sums"]["counts"][:, None]

    def predictor(self):
        weights = self.means[1] - self.means[0]
        return Direction(weights=weights, bias=-self.means.mean(axis=0) @ weights)


class Pace(Options):
    pace: float = 1.0


class Descent(Learner):
    """Takes one gradient step a round, from a start that follows the run's seed."""

    default_aggregator, families, default_rounds = "mean", ("vector",), 3
    predictor_kind, settings_kind = Direction, Pace
    calibration = {"max_slope": 1.5}

    def __init__(self, cohort, job):
        super().__init__(cohort, job)
        self.vector = np.random.default_rng(job.seed).normal(0, 0.1, 1 + len(cohort.task.column_names))

    def payload(self):
        rows = np.column_stack([np.ones(len(self.cohort)), self.cohort.design()])
        gradient = (self.cohort.labels - expit(rows @ self.vector)) @ rows / len(rows)
        step = self.job.settings.pace * self.job.clinics / self.job.rounds
        return {"vector": self.vector + step * gradient + self.job.random().normal(0, 0.05, len(gradient))}

    def receive(self, reply):
        if reply.accepted:
            self.vector = reply["vector"]

    def predictor(self):
        return Direction(weights=self.vector[1:], bias=self.vector[0])


def midhinge(updates, weights):
    return np.percentile(updates, [25, 75], axis=0).mean(axis=0)


def fair(updates, weights, context):
    weights = weights * context.signals["loss"] ** context.options["q"]
    weights /= weights.sum()
    context.explain(weights, "by size, times loss to the power q")
    context.state["velocity"] = 0.5 * context.state.get("velocity", 0) + weights @ updates
    return context.state["velocity"]


FAIR = DenseAggregator(rule=fair, signals=("loss",), rule_options={"q": 1.0}, robust=False)


def expected_events(rows, model):
    return expit(model.scores(rows)).sum() + rows.labels.sum()


def by_events(updates, weights, context):
    return context.signals["expected_events"] @ updates / context.signals["expected_events"].sum()


BY_EVENTS = DenseAggregator(rule=by_events, signals=(expected_events,), robust=False)
