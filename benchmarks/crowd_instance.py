"""The CROWD paper's synthetic instance, run through `aggregate`. Each ratio is a median of 12 seeds."""

import numpy as np

import aggregators

DIMENSIONS, HORIZON, SEEDS = 150, 3000, range(12)
#: By figure: the paper's value, and the band that counts as reproducing it.
BANDS = {
    "bias energy over the oracle's, round 50": (1.034, 0, 1.20),
    "gain over uniform weights": (6.7, 4.4, 10.3),
    "best single client over the oracle": (4.6, 3.3, 6.2),
    "n = 5, slope without the inversion": (0.634, 0.59, 0.73),
    "n = 5, slope with the inversion": (0.995, 0.94, 1.06),
    "5 of 20 take part, round 200, over the oracle": (None, 0, 1.30),
}


class Instance:
    def __init__(self, seed, clients):
        self.random = np.random.default_rng(seed)
        zeta = np.exp(self.random.uniform(np.log(0.2), np.log(3), clients))
        self.sigma = np.exp(self.random.uniform(np.log(0.5), np.log(3), clients))
        self.tilts = self.random.normal(size=(clients, DIMENSIONS)) * zeta[:, None] / DIMENSIONS**0.5
        self.energies = (self.tilts**2).sum(axis=1)
        self.oracle = 1 / (self.energies + self.sigma**2 / HORIZON)
        self.aggregator = aggregators.create("crowd", horizon=HORIZON)

    def play(self, rounds, present=None):
        """The last round's clients, and their lines of the report."""
        everyone = np.arange(len(self.tilts))
        for _ in range(rounds):
            chosen = everyone if present is None else self.random.choice(everyone, present, replace=False)
            noise = self.random.normal(size=(len(chosen), DIMENSIONS)) * self.sigma[chosen, None] / DIMENSIONS**0.5
            updates = self.tilts[chosen] + noise
            payloads = [
                {"client_id": f"c{i}", "n_samples": 100, "vector": g} for i, g in zip(chosen, updates, strict=True)
            ]
            lines = self.aggregator.aggregate(payloads, len(payloads))["report"]["clients"]
        return chosen, lines

    def bias(self, weights, chosen=slice(None)):
        return float(((weights / weights.sum() @ self.tilts[chosen]) ** 2).sum())


def one_seed(seed):
    full = Instance(seed, 20)
    found = full.bias(np.array([line["weight"] for line in full.play(50)[1]]))
    best = full.bias(full.oracle)

    partial = Instance(seed, 20)
    chosen, lines = partial.play(200, present=5)
    ratio = partial.bias(np.array([line["weight"] for line in lines]), chosen) / partial.bias(
        partial.oracle[chosen], chosen
    )
    return found / best, full.bias(np.ones(20)) / found, full.energies.min() / best, ratio


def slopes():
    """One regression over all seeds' clients. Without the inversion, theory gives (1 - 1/n)^2 = 0.64."""
    instances = [Instance(seed, 5) for seed in SEEDS]
    signals = [line["signals"] for instance in instances for line in instance.play(200)[1]]
    true = np.concatenate([instance.energies for instance in instances])
    return [np.polyfit(true, [one[name] for one in signals], 1)[0] for name in ("residual_energy", "energy")]


def figures():
    *full, partial = np.median([one_seed(seed) for seed in SEEDS], axis=0)
    return dict(zip(BANDS, [*full, *slopes(), partial], strict=True))
