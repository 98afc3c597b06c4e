"""One team's file: a derived feature, a network with BatchNorm and embeddings, a learner, an estimator and a rule."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from aggregators import Options
from clients import US130, Learner, Number, Predictor


def visits(rows):
    return {"visits": rows["number_inpatient"].astype(float) + rows["number_emergency"].astype(float)}


TASK = US130.without("race").adding(Number("visits", centre=1, unit=2), derive=visits)


class Net(nn.Module):
    def __init__(self, n_inputs, levels, width=8):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 2) for count in levels)
        self.hidden = nn.Linear(n_inputs + 2 * len(levels), width)
        self.norm = nn.BatchNorm1d(width)
        self.output = nn.Linear(width, 1)

    def forward(self, numbers, categories):
        embedded = [embedding(indices) for embedding, indices in zip(self.embeddings, categories.T, strict=True)]
        return self.output(self.activate(self.norm(self.hidden(torch.cat([numbers, *embedded], dim=1)))))

    def activate(self, hidden):
        return hidden.relu()


RIDGE = LogisticRegression(C=0.1)


class Discriminant(Predictor):
    weights: np.ndarray
    bias: float

    def log_odds(self, cohort):
        return cohort.design() @ self.weights + self.bias


class Shrinkage(Options):
    ridge: float = 0.1


class LDA(Learner):
    """Linear discriminant analysis, from the clinics' sums."""

    default_aggregator, families, default_rounds = "sum", ("sums",), 1
    predictor_kind, settings_kind = Discriminant, Shrinkage

    def payload(self):
        rows, classes = self.cohort.design().astype(float), np.eye(2)[self.cohort.labels]
        return {"sums": {"counts": classes.sum(axis=0), "totals": classes.T @ rows, "squares": rows.T @ rows}}

    def receive(self, reply):
        self.sums = reply["sums"]

    def predictor(self):
        counts, totals, squares = (self.sums[name] for name in ("counts", "totals", "squares"))
        means = totals / counts[:, None]
        within = (squares - totals.T @ means) / counts.sum() + self.job.settings.ridge * np.eye(len(squares))
        weights = np.linalg.solve(within, means[1] - means[0])
        return Discriminant(weights=weights, bias=np.log(counts[1] / counts[0]) - means.mean(axis=0) @ weights)


def midhinge(updates, weights):
    return np.percentile(updates, [25, 75], axis=0).mean(axis=0)
