"""Each heart hospital on its own patients, out of fold: the table in docs/folds.md.

Usage: python benchmarks/folds.py heart.csv task.toml [model]
"""

import sys

import pandas as pd

import us130_app

DEALS = 10

if __name__ == "__main__":
    path, task, model = [*sys.argv[1:], "logistic-exact"][:3]
    data = us130_app.load(path, task=task)
    deals = pd.concat(
        us130_app.simulate(us130_app.partition(data, folds=5, seed=seed), model).by_clinic() for seed in range(DEALS)
    )
    print(deals.groupby(level=["clinic", "version"])["auroc"].agg(["mean", "min", "max"]).round(3))
    print(deals.xs("federated", level="version").groupby("clinic")["verdict"].value_counts())
