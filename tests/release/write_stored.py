"""Wrote `stored/`. Run it only against commit 25b09a0, and never again: it is kept to show where the files came from.

Unlike the tests, it reads that commit's internals, for honest payloads and for the defaults of the options.
"""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from release_support import COMPARE, ROWS, RUN, STORED, registered, replies_of

import aggregators
import us130_app
from aggregators.payloads.limits import Limits
from aggregators.testing.scenarios import WRITERS, honest_runs
from clients import COLUMN_NAMES, newton_statistics

KEPT_ROWS = 1500
CLIENTS = 7
ROUNDS = {"crowd": 5, "fedcrf": 4, "logistic_newton": 7, "boosting_histogram": 9}
ROUNDS |= dict.fromkeys(["fedavg_delta", "fedadam", "fedyogi", "fedadagrad", "scaffold", "gradient_step"], 3)
OTHER_OPTIONS = {
    "mean": [{"max_weight": 0.16}, {"rule": "trimmed_mean", "trim": 2}],
    "linear": [{"align": "strict"}],
    "fedavg_delta": [{"lr": 0.5}],
    "fedadam": [{"lr": 0.1, "beta1": 0.5, "beta2": 0.9, "tau": 0.01, "bias_correction": True}, {"rule": "median"}],
    "fedyogi": [{"lr": 0.1, "beta2": 0.9, "bias_correction": True}],
    "fedadagrad": [{"lr": 0.1, "beta1": 0.0, "tau": 0.01}],
    "scaffold": [{"lr": 0.5}],
    "gradient_step": [{"lr": 0.3}],
    "trimmed_mean": [{"trim": 2}, {"trim_fraction": 0.3}],
    "geometric_median": [{"weighted": True, "tolerance": 1e-9, "max_iterations": 2000}],
    "krum": [{"f": 2}],
    "multi_krum": [{"f": 2, "weighted": True}],
    "clipped_mean": [{"max_norm": 1.0, "per_tensor": True, "weighted": True}],
    "crowd": [{"horizon": 5, "guard": 0}],
    "fedcrf": [{"clusters": 2, "temperature": 0.5, "seed": 3}],
    "logistic_newton": [{"l2": 5.0}, {"l2": 5.0, "intercept": False}],
    "forest_union": [{"max_weight": 0.16}],
    "prediction_average": [{"method": "vote", "threshold": 0.4}],
    "boosting_split": [{"lambda": 3.0, "gamma": 0.01, "min_child_weight": 1.0}],
    "boosting_histogram": [{"max_depth": 2, "n_trees": 3, "learning_rate": 0.3, "lambda": 1.0, "colsample": 1.0}],
    "calibration": [{"fit": False}, {"max_slope": 0.5}],
}
MODEL_ROUNDS = {"logistic": 3, "svm": 3, "mlp": 2, "logistic-exact": None, "forest": None, "boosting": 20}


def newton(random, rows, replies):
    own = np.random.default_rng(rows)
    features = own.normal(size=(rows, 2))
    labels = own.random(rows) < 1 / (1 + np.exp(1 - features[:, 0]))
    return newton_statistics(features, labels, np.array(replies[-1]["coefficients"] if replies else [0.0] * 3))


def coefficients(random, rows, replies):
    payload = WRITERS["coef"](random, rows, replies)
    if rows == 120:
        del payload["coef"]["visits"]
    return payload


def packed(write):
    def write_packed(*arguments):
        return {field: aggregators.pack(value) for field, value in write(*arguments).items()}

    return write_packed


def writers_for(name):
    kinds = [kind for kind, _ in honest_runs(lambda: aggregators.create(name))]
    writers = {kind: WRITERS[kind] for kind in kinds}
    for kind in {"vector", "delta", "gradient", "delta with control", "predictions"}.intersection(kinds):
        writers[f"packed {kind}"] = packed(WRITERS[kind])
    if "coef" in kinds:
        writers["coef"] = coefficients
    if name == "logistic_newton":
        return {"gradient with hessian": newton}
    return {kind: writers[kind] for kind in [*kinds, *sorted(writers.keys() - set(kinds))]}


def case(name, kind, write, options):
    rounds, replies = [], []
    while len(rounds) < ROUNDS.get(name, 1) and not (replies and replies[-1].get("done")):
        number, payloads = len(rounds) + 1, []
        for place in range(CLIENTS):
            # The release's SCAFFOLD ignores sizes, which is right only where they are equal.
            rows = 100 if name == "scaffold" else 100 + 20 * place
            fields = write(np.random.default_rng([number, place]), rows, replies)
            payloads.append({"client_id": f"clinic-{place}", "n_samples": rows} | fields)
        payloads.insert(2, {"client_id": "broken", "n_samples": 100} | dict.fromkeys(fields, "oops"))
        payloads.append({"client_id": "absent", "abstain": "no rows"})
        rounds.append(payloads)
        replies = replies_of(aggregators.create(name, **options), name, rounds)
    engine = registered({name: aggregators.create(name, **options)} if options else None)
    broadcast = replies_of(engine[name], name, rounds)
    return {"name": name, "kind": kind, "options": options, "rounds": rounds, "direct": replies, "broadcast": broadcast}


def write_rounds():
    cases = []
    for name in aggregators.names():
        writers = writers_for(name)
        cases += [case(name, kind, write, {}) for kind, write in writers.items()]
        cases += [case(name, *next(iter(writers.items())), options) for options in OTHER_OPTIONS.get(name, [])]
    (STORED / "rounds.json.gz").write_bytes(gzip.compress(json.dumps(cases).encode(), mtime=0))
    defaults = {name: aggregators.create(name).settings_for({}).values for name in aggregators.names()}
    write_json("options.json", {"aggregators": defaults, "limits": Limits().model_dump()})


def write_json(name, content):
    (STORED / name).write_text(json.dumps(content, indent=1) + "\n")


def write_folders(scratch):
    def us130(line):
        subprocess.run([sys.executable, "-m", "us130_app", *line.split()], cwd=scratch, check=True)

    us130("new-tool my-tool")
    shutil.copytree(scratch / "my-tool", STORED / "tool", ignore=shutil.ignore_patterns("vendor"))
    ROWS.write_bytes(b"".join(ROWS.read_bytes().splitlines(keepends=True)[: KEPT_ROWS + 1]))
    shutil.copyfile(ROWS, scratch / "rows.csv")
    us130(f"{RUN} --out run")
    us130("predict --model run --data rows.csv --out predictions.csv")
    us130(f"{COMPARE} --out compare")
    shutil.copytree(scratch / "run", STORED / "run")
    shutil.copytree(scratch / "compare", STORED / "compare", ignore=shutil.ignore_patterns("report.html"))
    shutil.copy(scratch / "predictions.csv", STORED)


def write_simulations():
    data = us130_app.load(ROWS)
    clinics, models = us130_app.partition(data, 3, "size-skew", seed=1), {}
    for model, rounds in MODEL_ROUNDS.items():
        result = us130_app.simulate(clinics, model, rounds=rounds, seed=1, baselines=False)
        models[model] = {
            "rounds": rounds,
            "aggregator": result.metrics["aggregator"],
            "options": {key: value for key, value in result.settings()["options"].items() if key.startswith("client.")},
            "probabilities": result.model.probabilities(clinics.test)[:20].tolist(),
        }
    sizes = {
        scheme: [len(rows) for rows in us130_app.partition(data, 4, scheme, seed=2).readable.values()]
        for scheme in ("iid", "round-robin", "age", "specialty", "label-skew", "size-skew")
    }
    columns = dict(zip(COLUMN_NAMES, clinics.test.design().sum(axis=0, dtype=float).tolist(), strict=True))
    write_json("simulations.json", {"models": models, "clinic_sizes": sizes, "column_sums": columns})


if __name__ == "__main__":
    STORED.mkdir()  # fails if the files are there, so that nothing frozen is overwritten
    write_rounds()
    with tempfile.TemporaryDirectory() as folder:
        write_folders(Path(folder))
    write_simulations()
