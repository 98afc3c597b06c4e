"""Every model and defence on the reference split: python benchmarks/accuracy.py [PATH|uci]"""

import time

import real_data
import xgboost

from clients.targets.ranking import evaluate
from us130_app import partition, simulate


def line(title, figures, seconds):
    print(f"{title:52} AUROC {figures['auroc']:.4f}  Brier {figures['brier']:.4f}  {seconds:5.1f} s", flush=True)


def federated(title, clinics, *arguments, **settings):
    result = simulate(clinics, *arguments, baselines=False, **settings)
    line(
        f"{title}, {result.metrics['cost']['exchanges']} exchanges",
        result.metrics["federated"],
        result.run.seconds,
    )


def pooled_xgboost(dataset, test):
    train = dataset.cohort.take(dataset.cohort.patients % 5 != 0)
    features, start = train.design(), time.perf_counter()
    model = xgboost.XGBClassifier(
        n_estimators=112, max_depth=4, learning_rate=0.107, reg_lambda=100, colsample_bytree=0.4
    )
    model.fit(features, train.labels)
    seconds = time.perf_counter() - start
    line(
        "pooled XGBoost, boosting's settings",
        evaluate(model.predict_proba(test.design())[:, 1], test.labels, 0.5),
        seconds,
    )


if __name__ == "__main__":
    dataset = real_data.load()
    iid = partition(dataset, 5)
    for model in ("logistic", "svm", "mlp", "logistic-exact", "forest", "boosting"):
        federated(f"5 iid: {model}", iid, model)
    federated("5 iid: boosting, as the tool's default", iid, "boosting", rounds=20, options={"parallel_trees": 23})
    federated("5 iid: boosting, one tree at a time", iid, "boosting", options={"parallel_trees": 1})
    pooled_xgboost(dataset, iid.test)
    federated("5 iid: svm, gradient_step", iid, "svm", "gradient_step")
    federated("130 round-robin: logistic", partition(dataset, 130, "round-robin"))

    by_age = partition(dataset, 5, "age")
    for name in ("fedavg", "fedadam", "fedyogi", "fedadagrad", "scaffold"):
        federated(f"5 by age: mlp, {name}", by_age, "mlp", name)
    federated("5 by age: mlp, FedProx 0.01", by_age, "mlp", options={"client.prox_mu": 0.01})

    ten = partition(dataset, 10)
    federated("10 iid, no attack: mean", ten, "logistic", "mean")
    defences = {"mean": {}, "median": {}, "trimmed_mean": {"trim": 2}, "multi_krum": {"f": 2}, "geometric_median": {},
                "krum": {"f": 2}, "clipped_mean": {}}  # fmt: skip
    for name, options in defences.items():
        federated(
            f"10 iid, 2 sign-flip: {name}",
            ten,
            "logistic",
            name,
            options=options,
            attackers=2,
            attack="sign-flip",
        )
