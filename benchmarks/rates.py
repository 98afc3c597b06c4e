"""What the rates of codes gain on US-130: the table in docs/own-task.md.

It cross-validates on the reference split's training rows, in 4 folds by patient, and reads no test row.
"""

import sys
from dataclasses import replace

import numpy as np
from real_data import load
from sklearn.metrics import roc_auc_score

import us130_app
from clients import US130_RATES
from clients.tasks.cohort import Cohort

FOLDS, RESAMPLES, FLOOR = 4, 300, 0.0015


def out_of_fold(dataset, model="boosting"):
    """The training rows of five clinics, and each one's risk by the federated model of the other folds."""
    federation = us130_app.partition(dataset, 5)
    rows = Cohort.joined(list(federation.readable.values()))
    patients = np.unique(rows.patients)
    dealt = np.random.default_rng(0).permutation(len(patients)) % FOLDS
    risks = np.zeros(len(rows))
    for fold in range(FOLDS):
        aside = patients[dealt == fold]
        clinics = {name: own.take(~np.isin(own.patients, aside)) for name, own in federation.readable.items()}
        scored = np.isin(rows.patients, aside)
        others = replace(federation, clinics=clinics, test=rows.take(scored), test_homes=np.full(scored.sum(), ""))
        risks[scored] = us130_app.simulate(others, model, baselines=False).scored.probabilities
    return rows, risks


def paired_interval(rows, plain, rated):
    """Of the gain in AUROC, by resampling patients."""
    patient = np.unique(rows.patients, return_inverse=True)[1]
    draws = np.random.default_rng(0).poisson(size=(RESAMPLES, patient.max() + 1))
    gains = [
        roc_auc_score(rows.labels, rated, sample_weight=weights)
        - roc_auc_score(rows.labels, plain, sample_weight=weights)
        for weights in (drawn[patient] for drawn in draws)
    ]
    return np.quantile(gains, [0.025, 0.975])


if __name__ == "__main__":
    rows, plain = out_of_fold(load())
    same_rows, rated = out_of_fold(us130_app.load(sys.argv[1] if sys.argv[1:] else None, task=US130_RATES))
    assert np.array_equal(rows.encounters, same_rows.encounters)
    without, with_rates = (roc_auc_score(rows.labels, risks) for risks in (plain, rated))
    low, high = paired_interval(rows, plain, rated)
    print(f"boosting: {without:.4f} without rates, and {with_rates:.4f} with them")
    print(f"a gain of {with_rates - without:.4f} ({low:.4f} to {high:.4f})")
    if with_rates - without < FLOOR:
        sys.exit(f"That is under the floor of {FLOOR}.")
