"""One made-up table with an outcome of each kind, and its tasks."""

import numpy as np
import pandas as pd
from scipy.special import expit

from clients import Category, Number, Task

FEATURES = [Number("age", centre=60, unit=10), Category("sex", ["f", "m"]), Number("dose", centre=2)]
OUTCOMES = {
    "binary": {"outcome": "ill"},
    "continuous": {"outcome": "weight", "centre": 3200, "unit": 500},
    "count": {"outcome": "visits", "exposure": "years", "centre": 2, "unit": 3},
    "survival": {"outcome": "died", "time": "days", "horizon": 300},
}


def task_of(kind, **changes):
    roles = {"patient": "id", "site": "hospital", "groups": ["sex"]}
    others = {"ill", "weight", "visits", "years", "died", "days"} - set(OUTCOMES[kind].values())
    return Task(FEATURES, kind=kind, ignore=sorted(others), **OUTCOMES[kind] | roles | changes)


def four_hospitals():
    """Made-up rows of four hospitals that differ in size, in their doses and in their outcomes. Patients recur."""
    random, count = np.random.default_rng(3), 900
    patient = np.sort(random.integers(count, size=1500))
    hospital = random.choice(4, count, p=[0.5, 0.3, 0.15, 0.05])[patient]
    rows = len(patient)
    table = pd.DataFrame(
        {
            "id": patient + 1,
            "hospital": np.array(list("abcd"))[hospital],
            "age": random.normal(60, 10, rows).round(),
            "sex": random.choice(["f", "m"], count)[patient],
            "dose": (random.normal(2, 0.6, rows) + np.array([0, 1.5, -1, 0])[hospital]).round(1),
            "years": random.integers(5, 30, rows) / 10,
        }
    )
    score = 0.05 * (table.age - 60) + 0.3 * (table.sex == "m") - 0.2 * (table.dose - 2)
    score += np.array([0, 0.5, -0.3, 0.2])[hospital] + random.normal(0, 0.2, count)[patient]
    until_death, until_lost = random.exponential(400 * np.exp(-score)), random.uniform(50, 900, rows)
    return table.assign(
        ill=(random.random(rows) < expit(score - 0.5)).astype(int),
        weight=(3200 + 500 * score + random.normal(0, 400, rows)).round(),
        visits=random.poisson(2 * table.years * np.exp(score / 2)),
        died=(until_death <= until_lost).astype(int),
        days=10 * np.ceil(np.minimum(until_death, until_lost) / 10),  # so that many events tie
    )
