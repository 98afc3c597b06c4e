"""What min_cell=10 removes from secure totals, and what it costs: python benchmarks/min_cell.py [PATH|uci] [PART...]

The parts are removed, cost, many and evaluation; by default, all.
"""

import sys
from unittest.mock import patch

import numpy as np
import real_data
from sklearn.metrics import f1_score, roc_auc_score

from aggregators import create, unpack
from aggregators.kernels.scores import CENTRES
from clients import US130_RATES, Cohort
from clients.evaluation import metrics_payload
from clients.privacy.cells import pooled_risks
from clients.run.exchange import Exchange
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from us130_app import partition
from us130_app.runtime.federate import federate


def train(clinics, model, min_cell):
    task = next(iter(clinics.values())).task
    return federate(clinics, Plan.of(RunSpec(model=model, secure=True, options={"min_cell": min_cell}), task))


def totals(clinics, model, min_cell):
    """The run, and by aggregator each round's total less the coordinator's own part, from the unmasked payloads."""
    sent, send = {}, Exchange.send

    def listening(exchange, aggregator, message):
        if exchange.client_id != exchange.coordinator_id:
            sent.setdefault(aggregator, {}).setdefault(exchange.used, []).append(unpack(message))
        return send(exchange, aggregator, message)

    with patch.object(Exchange, "send", listening):
        run = train(clinics, model, min_cell)
    names = ("hessian", "gradient", "histograms", "positives", "negatives")
    return run, {
        aggregator: [
            {name: sum(np.asarray(one[name], float) for one in payloads) for name in names if name in payloads[0]}
            for payloads in rounds.values()
        ]
        for aggregator, rounds in sent.items()
    }


def rebuilt(first_round, rows):
    """Notebook 8's attack: how many rows it reads from Newton's first total, with every feature and the outcome."""
    products = 4 * first_round["hessian"]
    lone = np.flatnonzero(np.isclose(np.diag(products), 1) & np.isclose(products[0], 1))
    guesses = np.column_stack([products[lone, 1:], first_round["gradient"][lone] + 0.5])
    truth = np.column_stack([rows.design(), rows.labels])
    return sum(bool(len(guesses)) and np.abs(guesses - row).max(axis=1).min() < 1e-4 for row in truth)


def in_a_lone_pair(rows):
    """The share of rows that are the only one with some pair of levels, which a Hessian counts."""
    design = rows.design()
    levels = design[:, np.isin(design, (0, 1)).all(axis=0)]
    return float((((levels @ (levels.T @ levels == 1)) * levels).sum(axis=1) > 0).mean())


def certain(calibration, scores):
    """The share of rows whose nearest occupied bin has only one outcome."""
    occupied = np.flatnonzero(calibration["positives"] + calibration["negatives"])
    nearest = occupied[np.abs(np.arcsinh(scores)[:, None] - np.arcsinh(CENTRES[occupied])).argmin(axis=1)]
    return float((calibration["positives"][nearest] * calibration["negatives"][nearest] == 0).mean())


def removed(dataset):
    for size in (100, 300, 1000):
        for min_cell in (0, 10):
            found = []
            for seed in range(5):
                sample = np.random.default_rng(seed).permutation(len(dataset.cohort))[: 3 * size].reshape(3, -1)
                clinics = {name: dataset.cohort.take(rows) for name, rows in zip("abc", sample, strict=True)}
                run, sums = totals(clinics, "logistic-exact", min_cell)
                others = Cohort.joined([clinics["b"], clinics["c"]])
                seen = run.model.merges.applied(others) if run.model.merges else others
                boosted = totals(clinics, "boosting", min_cell)[1]["boosting_histogram"][1:]
                rest = dataset.cohort.take(np.setdiff1d(np.arange(0, len(dataset.cohort), 5), sample))
                found.append(
                    {
                        "rebuilt": rebuilt(sums["logistic_newton"][0], seen),
                        "certain": certain(sums["calibration"][0], run.model.predictor.scores(seen)),
                        "in a lone pair": in_a_lone_pair(seen),
                        "bins of one row": sum((one["histograms"][..., 2] == 1).sum() for one in boosted),
                        "AUROC": roc_auc_score(rest.labels, run.model.probabilities(rest)),
                    }
                )
            ranges = (
                f"{name} {min(one[name] for one in found):.3g} to {max(one[name] for one in found):.3g}"
                for name in found[0]
            )
            print(f"3 clinics of {size} rows, min_cell {min_cell}: {', '.join(ranges)}", flush=True)


def compared(dataset, count, model):
    clinics, figures = partition(dataset, count), []
    for min_cell in (0, 10):
        run = train(clinics.clinics, model, min_cell)
        risks, labels = run.model.probabilities(clinics.test), clinics.test.labels
        flagged = risks >= run.model.calibration.threshold
        figures.append(
            f"AUROC {roc_auc_score(labels, risks):.4f}, Brier {np.mean((risks - labels) ** 2):.4f}, "
            f"F1 {f1_score(labels, flagged):.3f}, {run.bytes_sent / 1e6:.0f} MB"
        )
    print(f"{count} clinics, {model}{' with rates' * bool(dataset.task.rates)}: {' -> '.join(figures)}", flush=True)


def cost(dataset):
    for model in ("logistic-exact", "logistic", "mlp", "boosting"):
        compared(dataset, 5, model)
    compared(real_data.load(task=US130_RATES), 5, "logistic-exact")


def many(dataset):
    for model in ("logistic", "boosting"):
        compared(dataset, 30, model)


def evaluation(dataset):
    """How far the AUROC across clinics, as a tool publishes it, lies from the exact one of the same rows."""
    clinics = partition(dataset, 5)
    model = train(clinics.clinics, "logistic-exact", 10).model
    risks, threshold = model.probabilities(clinics.test), model.calibration.threshold
    for count, size in ((5, 3900), (5, 500), (5, 100), (100, 100)):
        errors = []
        for seed in range(10):
            sample, payloads = np.random.default_rng(seed).permutation(len(risks))[: count * size], []
            for own in sample.reshape(count, -1):
                rows = clinics.test.take(own)
                pooled, flagged = pooled_risks(risks[own], rows, threshold, 10, 4 * count * size)
                payloads.append(metrics_payload(pooled, rows, threshold, True, flagged, {}))
            published = create("metrics").aggregate(payloads)["overall"]["auroc"]
            errors.append(published - roc_auc_score(clinics.test.labels[sample], risks[sample]))
        print(f"{count} clinics of {size} held-out rows: AUROC off by {np.mean(errors):+.4f}, SD {np.std(errors):.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (removed, cost, many, evaluation)}
    dataset = real_data.load()
    for name in sys.argv[2:] or parts:
        parts[name](dataset)
