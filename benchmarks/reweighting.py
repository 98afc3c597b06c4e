"""CROWD against its paper, and all three weightings on US-130: python benchmarks/reweighting.py [PATH|uci]

US-130: 8 clinics with a 14-fold size range (equal sizes under label skew), clean test rows, 8 seeds.
"""

import crowd_instance
import numpy as np
import real_data

from us130_app import partition, simulate

SEEDS = range(8)
#: The partition, and how many of the largest clinics have 25% of their labels flipped.
SCENARIOS = {
    "IID": ("size-skew", 0),
    "one with 25% flipped": ("size-skew", 1),
    "three with 25% flipped": ("size-skew", 3),
    "clean, with label skew": ("label-skew", 0),
}
METHODS = {
    "CROWD": ("logistic", "crowd", {}),
    "CROWD, no guard": ("logistic", "crowd", {"guard": 0}),
    "FedCRF": ("logistic", "fedcrf", {}),
    "FedOUI (MLP)": ("mlp", "fedoui", {}),
}


def changes(dataset, scheme, faulty, seed):
    """For each method, its log-loss and AUROC less those of size weights."""
    clinics = partition(dataset, 8, scheme, seed=seed)

    def figures(model, aggregator, options):
        fault = {"attackers": faulty, "attack": "noisy-labels"}
        found = simulate(clinics, model, aggregator, options=options, seed=seed, baselines=False, **fault).metrics[
            "federated"
        ]
        return np.array([found["log_loss"], found["auroc"]])

    by_size = {model: figures(model, "mean", {}) for model in ("logistic", "mlp")}
    return [figures(*method) - by_size[method[0]] for method in METHODS.values()]


if __name__ == "__main__":
    for name, value in crowd_instance.figures().items():
        paper, low, high = crowd_instance.BANDS[name]
        print(
            f"{name:48} {value:6.3f}  paper {paper or '-'!s:6} "
            f"{'in' if low <= value <= high else 'OUTSIDE'} {low} to {high}"
        )
    dataset = real_data.load()
    print(
        f"\nChange from size weights in 1e-4: log-loss +- its standard error [AUROC]\n{'':24}",
        *(f"{name:>22}" for name in METHODS),
    )
    for scenario, setting in SCENARIOS.items():
        found = 1e4 * np.array([changes(dataset, *setting, seed) for seed in SEEDS])
        errors = found[..., 0].std(axis=0, ddof=1) / len(SEEDS) ** 0.5
        cells = (
            f"{loss:+.1f} +-{error:.1f} [{auroc:+.0f}]"
            for (loss, auroc), error in zip(found.mean(axis=0), errors, strict=True)
        )
        print(f"{scenario:24}", *(f"{cell:>22}" for cell in cells), flush=True)
