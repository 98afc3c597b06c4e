"""What differential privacy costs on the reference split: python benchmarks/epsilon.py [PATH|uci]"""

import time
import warnings

import numpy as np
import real_data

from us130_app import partition, simulate

RUNS = 3


def measure(clinics, model, epsilon, secure):
    started = time.process_time()
    results = [
        simulate(clinics, model, seed=seed, baselines=False, secure=secure, epsilon=epsilon) for seed in range(RUNS)
    ]
    aurocs, briers = ([result.metrics["federated"][name] for result in results] for name in ("auroc", "brier"))
    print(
        f"{len(clinics.clinics):3} clinics  {model:8}  epsilon {epsilon!s:4}  {'secure' if secure else 'plain ':6}  "
        f"AUROC {np.mean(aurocs):.4f} ({min(aurocs):.4f} to {max(aurocs):.4f})  Brier {np.mean(briers):.4f}  "
        f"{(time.process_time() - started) / RUNS:5.1f} s of CPU a run",
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    dataset = real_data.load()
    five, many = partition(dataset, 5), partition(dataset, 130)
    for clinics, model in ((five, "logistic"), (five, "mlp"), (many, "logistic")):
        for secure in (True, False):
            measure(clinics, model, 1, secure)
    for model in ("logistic", "mlp"):
        for epsilon in (0.5, 3, 8):
            measure(five, model, epsilon, secure=True)
        measure(five, model, None, secure=False)
