"""What differential privacy costs on the reference split.

python benchmarks/epsilon.py PATH|uci [targets|budgets|limits]
"""

import sys
import time
import warnings
from dataclasses import replace
from threading import Event

import numpy as np
import real_data

from aggregators.registry import every_aggregator
from clients.run.clinic import Clinic
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.targets.ranking import Ranking
from us130_app import partition, simulate
from us130_app.runtime.runner import run_clinics

RUNS = 3


def measure(clinics, model, epsilon, secure=True, rounds=None):
    started, settings = time.process_time(), {"baselines": False, "secure": secure, "epsilon": epsilon}
    results = [simulate(clinics, model, seed=seed, rounds=rounds, **settings) for seed in range(RUNS)]
    aurocs, briers = ([result.metrics["federated"][name] for result in results] for name in ("auroc", "brier"))
    print(
        f"{len(clinics.clinics):3} clinics  {clinics.table()['patients'].sum():6} patients  {model:8}  "
        f"{results[0].plan.rounds} rounds  epsilon {epsilon!s:4}  {'secure' if secure else 'plain ':6}  "
        f"AUROC {np.mean(aurocs):.4f} ({min(aurocs):.4f} to {max(aurocs):.4f})  Brier {np.mean(briers):.4f}  "
        f"{(time.process_time() - started) / RUNS:5.1f} s of CPU a run",
        flush=True,
    )


def targets(dataset):
    five, many = partition(dataset, 5), partition(dataset, 130)
    for clinics, model in ((five, "logistic"), (five, "mlp"), (many, "logistic")):
        for secure in (True, False):
            measure(clinics, model, 1, secure)


def budgets(dataset):
    five = partition(dataset, 5)
    for model in ("logistic", "mlp"):
        for epsilon in (0.5, 3, 8):
            measure(five, model, epsilon)
        measure(five, model, None, secure=False)


def evaluation_error(clinics):
    """The AUROC that a deployed run publishes, less the true one. The test patients are dealt out as the held-out."""
    plan, test = Plan.of(RunSpec(secure=True, epsilon=1), evaluates=True), clinics.test
    homes = np.unique(test.patients, return_inverse=True)[1] % len(clinics.clinics)

    def work(place, rows):
        return lambda app: app.take_part(Clinic(lambda: plan, lambda: (rows, test.take(homes == place))))

    works = {name: work(place, rows) for place, (name, rows) in enumerate(clinics.clinics.items())}
    trained, *_ = run_clinics(works, every_aggregator({}), plan.exchanges, Event(), lambda reply: None)[0].values()
    return trained.evaluation.overall.auroc - Ranking(trained.model.probabilities(test), test.labels).figures()[0]


def limits(dataset):
    five = partition(dataset, 5)
    for model in ("logistic", "mlp"):  # what the tool's default of 24 exchanges leaves
        measure(five, model, 1, rounds=17)
    for each in (600, 2200):
        chosen = {
            name: np.random.default_rng(0).permutation(np.unique(rows.patients))[:each]
            for name, rows in five.clinics.items()
        }
        few = {name: rows.take(np.isin(rows.patients, chosen[name])) for name, rows in five.clinics.items()}
        measure(replace(five, clinics=few), "logistic", 1)
    errors = [evaluation_error(five) for _ in range(6)]
    print(f"the published AUROC errs by {np.mean(errors):+.3f}, with a deviation of {np.std(errors, ddof=1):.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    dataset = real_data.load()
    for part in (targets, budgets, limits):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            part(dataset)
