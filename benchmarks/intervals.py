"""How often the interval between two runs covers their true difference in AUROC.

Scores are normal, so a model that parts the outcomes by d has the AUROC Phi(d / sqrt 2). A seed moves d by `luck`, and
gives each patient's score some noise of its own.
"""

import argparse

import numpy as np
from scipy.special import expit, ndtr

from clients.targets.ranking import Ranking
from us130_app.evidence.bootstrap import interval, interval_over_seeds, patient_draws

ROWS, LEAD, SHARED = 300, 1.3, 0.98


def coverage(seeds: int, luck: float, trials: int) -> tuple[float, float]:
    """Of the whole interval, and of the patients' margin alone."""
    random, draws = np.random.default_rng(0), patient_draws(np.arange(ROWS), 500)
    truth, covered = ndtr(LEAD / np.sqrt(2 + luck**2)) - ndtr(1 / np.sqrt(2)), []
    for _ in range(trials):
        labels, (first, second) = (random.random(ROWS) < 0.3).astype(int), random.normal(size=(2, ROWS))
        noises = SHARED * first + np.sqrt((1 - SHARED**2) / 2) * (second + random.normal(size=(seeds, ROWS)))
        scores = [first + labels, *(noise + random.normal(LEAD, luck) * labels for noise in noises)]
        aurocs = np.array([Ranking(expit(one), labels).resampled(draws)[0] for one in scores])
        gaps = aurocs[1:] - aurocs[0]
        intervals = (interval_over_seeds(gaps), interval(gaps.mean(axis=0)))
        covered.append([one is not None and one["low"] <= truth <= one["high"] for one in intervals])
    whole, patients_alone = np.mean(covered, axis=0)
    return whole, patients_alone


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    for luck in (0, 0.05, 0.3):
        cells = ["{:.0%} ({:.0%})".format(*coverage(seeds, luck, trials)) for seeds in (1, 2, 3, 5)]
        print(f"| {luck} | {' | '.join(cells)} |", flush=True)
