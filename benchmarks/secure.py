"""Secure sums against the same runs in the clear, on US-130: python benchmarks/secure.py [PATH|uci] [PART...]

The parts are cost, many, median and rebuilding; by default, all.
"""

import sys
import time

import numpy as np
import real_data

from aggregators import unpack
from clients import newton_statistics
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from us130_app import partition, simulate
from us130_app.runtime.federate import federate

MODELS = [("logistic", "mean"), ("logistic", "scaffold"), ("mlp", None), ("logistic-exact", None), ("boosting", None)]


def against_plain(clinics, model, aggregator, repeats, rounds=None):
    """The two kinds of run take turns, and the least CPU time of each counts."""
    seconds, runs = {False: [], True: []}, {}
    for secure in [False, True] * repeats:
        plan = Plan.of(RunSpec(model=model, aggregator=aggregator, rounds=rounds, secure=secure))
        started = time.process_time()
        runs[secure] = federate(clinics.clinics, plan)
        seconds[secure].append(time.process_time() - started)
    plain, secure = (runs[side].model.probabilities(clinics.test) for side in (False, True))
    print(
        f"{len(clinics.clinics):3} clinics, {model:14} {plan.aggregator_name:18} {plan.rounds:3} rounds: "
        f"CPU {min(seconds[False]):5.1f} s x {min(seconds[True]) / min(seconds[False]):.2f}, "
        f"bytes x {runs[True].bytes_sent / runs[False].bytes_sent:.2f}, "
        f"largest change in a risk {np.abs(plain - secure).max():.1e}",
        flush=True,
    )


def cost(dataset):
    for model, aggregator in MODELS:
        against_plain(partition(dataset, 5), model, aggregator, repeats=2)


def many(dataset):
    clinics = partition(dataset, 130)
    for model, rounds in (("logistic", None), ("logistic-exact", None), ("boosting", 20)):
        against_plain(clinics, model, None, repeats=1, rounds=rounds)


def median(dataset):
    clinics = partition(dataset, 15)
    for aggregator, liars in (("median", 0), ("median", 2), ("median", 3), ("mean", 2)):
        attack = {"attackers": liars, "attack": "sign-flip"}
        result = simulate(clinics, "logistic", aggregator, secure=True, baselines=False, **attack)
        print(
            f"secure {aggregator}, {liars} of 15 flip signs: AUROC {result.metrics['federated']['auroc']:.4f}",
            flush=True,
        )


def rebuilt(cohorts):
    """How many true rows, outcome included, can be read from Newton's first payload for these rows together."""
    features = np.concatenate([cohort.design() for cohort in cohorts]).astype(float)
    labels = np.concatenate([cohort.labels for cohort in cohorts])
    payload = unpack(newton_statistics(features, labels, np.zeros(1 + features.shape[1])))
    products = 4 * payload["hessian"]
    lone = np.flatnonzero((np.diag(products) == 1) & (products[0] == 1))
    guesses = {(*products[column, 1:], payload["gradient"][column] + 0.5) for column in lone}
    return len(guesses & {(*row, label) for row, label in zip(features.tolist(), labels.tolist(), strict=True)})


def rebuilding(dataset):
    for count in (5, 130):
        cohorts = list(partition(dataset, count).clinics.values())
        single = sum(rebuilt([cohort]) for cohort in cohorts)
        print(f"{count:3} clinics: {single} rows rebuilt from single payloads, {rebuilt(cohorts)} from their total")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, many, median, rebuilding)}
    dataset = real_data.load()
    for name in sys.argv[2:] or parts:
        parts[name](dataset)
