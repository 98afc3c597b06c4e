"""Wrote `stored/`. Run it only against commit fd30137, and never again: it is kept to show where the files came from.

Unlike the tests, it reads that commit's internals, for honest payloads and to overhear the coordinator.
"""

import gzip
import json
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import fd30137_team as team
import numpy as np
import pandas as pd
from fd30137_support import (
    COMPARE,
    NEW_TOOL,
    ON_THE_WARD,
    RUN,
    SIMULATIONS,
    STORED,
    WARD,
    Prevalence,
    rows_for,
    train,
    with_words,
    words_of,
)
from release_support import replies_of
from scipy.special import expit

import aggregators
import us130_app
from aggregators.coordinator.coordinator import Coordinator
from aggregators.testing.scenarios import WRITERS, payloads_for, writer_for
from clients import newton_statistics

KEPT_ROWS = 30
#: Masked words do not compress, so an exchange with more than this many a clinic is stored without its masks.
MOST_MASKED_WORDS = 150
#: The name, the kind of payload and the options of what the release added to the aggregators.
PLAIN = [
    ("bulyan", "vector", {}),
    ("bulyan", "state_dict", {"f": 0}),
    ("centered_clipping", "vector", {}),
    ("centered_clipping", "vector", {"radius": 0.2, "iterations": 2, "weighted": True}),
    ("fedavgm", "delta", {}),
    ("fedavgm", "delta", {"momentum": 0.5, "lr": 0.7, "buffers": "bias"}),
    ("qfedavg", "delta", {}),
    ("qfedavg", "delta", {"q": 2.0, "lipschitz": 3.0}),
    ("sum", "sums", {}),
    ("median", "vector", {"mix": 2}),
    ("scaffold", "delta with control", {}),
    ("fedcrf", "prototypes and cells", {}),
]


def write_json(name, content):
    text = json.dumps(content, allow_nan=False).encode()
    (STORED / name).write_bytes(gzip.compress(text, mtime=0))


def write_ward(count=720):
    random = np.random.default_rng(0)
    patient = random.integers(1000, 1600, count)
    hospital = np.select([patient < 1300, patient < 1480], ["north", "east"], "south")
    ward = pd.DataFrame({"stay": 5000 + np.arange(count), "mrn": patient, "hospital": hospital})
    ward["part"] = np.where(patient % 3 == 0, "test", "train")
    ward["age"] = random.normal(58 + 8 * (hospital == "south"), 12).round().astype(int)
    ward["lactate"] = random.normal(2.4, 0.7, count).clip(0.3).round(1)
    ward["visits"] = random.poisson(2.5, count)
    ward["pulse"] = random.normal(85, 15, count).round().astype(int)
    ward["pressure"] = random.normal(120, 15, count).round().astype(int)
    ward["sex"] = random.choice(["F", "M"], count)
    ward["stage"] = random.choice(["early", "middle", "late"], count)
    risk = (ward["age"] - 60) / 14 + (ward["lactate"] - 2.4) + (ward["pulse"] - 85) / 25 + (ward["stage"] == "late")
    ward["died"] = np.where(random.random(count) < expit(risk - 1.2 + 0.6 * (hospital == "east")), "yes", "no")
    ward.loc[random.random(count) < 0.1, "lactate"] = np.nan
    ward.to_csv(WARD, index=False)


def write_plain_rounds():
    cases = []
    for name, kind, options in PLAIN:
        write, rounds, replies = writer_for(kind, aggregators.create(name, **options)), [], []
        while len(rounds) < 3:
            rounds.append(payloads_for(write, replies))
            replies = replies_of(aggregators.create(name, **options), name, rounds)
        cases.append({"name": name, "options": options, "rounds": rounds, "replies": replies})
    write_json("plain.json.gz", cases)


def without_masks(payloads, reply):
    """The first clinic of each sum gets its total, and the others get zeros."""
    by_id = {payload["client_id"]: payload for payload in payloads}
    for group in reply["report"]["summed"].values():
        total = sum(words_of(by_id[name]) for name in group)
        by_id |= {name: with_words(by_id[name], total * np.uint64(name == group[0])) for name in group}
    return list(by_id.values())


def overheard(run):
    exchanges, aggregate = [], Coordinator.aggregate

    def record(self, name, data, n_clients, meta):
        payloads = json.loads(json.dumps(data))
        reply = aggregate(self, name, data, n_clients, meta)
        long = "masked_words" in payloads[0] and len(words_of(payloads[0])) > MOST_MASKED_WORDS
        if reply["status"] in ("ok", "void"):
            exchanges.append(
                {
                    "name": name,
                    "meta": meta.model_dump(mode="json", by_alias=True),
                    "payloads": without_masks(payloads, reply) if long else payloads,
                    "needs_masks": long,
                    "reply": reply,
                }
            )
        return reply

    with patch.object(Coordinator, "aggregate", record), warnings.catch_warnings(action="ignore"):
        run()
    return exchanges


def in_a_session(name, write, rounds=1, clinics=3, leaver=None, **arguments):
    def work(session, place):
        replies = []
        for number in range(rounds):
            if (place, number) == (leaver, 1):
                raise RuntimeError("the power went out")
            rows = 240 + 60 * place
            fields = write(np.random.default_rng([number, place]), rows, replies)
            replies.append(session.send(name, {"n_samples": rows} | fields))

    return lambda: us130_app.run_local(work, list(range(clinics)), {"own": Prevalence()}, secure=True, **arguments)


def newton(random, rows, replies):
    own = np.random.default_rng(rows)
    features = own.normal(size=(rows, 2))
    labels = own.random(rows) < expit(features[:, 0] - 1)
    at = replies[-1]["coefficients"] if replies else np.zeros(3)
    return newton_statistics(features, labels, at, patients=np.arange(rows) // 2)


def groups(random, rows, replies):
    everyone, women = (WRITERS["groups"](random, count, replies)["groups"]["all"] for count in (rows, rows // 2))
    return {"groups": {"all": everyone, "sex=female": women}}


def in_a_simulation(model, aggregator=None, clinics=None, **arguments):
    federation = us130_app.partition(us130_app.load(WARD, task=team.TASK), clinics)
    return lambda: us130_app.simulate(federation, model, aggregator, baselines=False, secure=True, **arguments)


def write_secure_runs():
    runs = {
        "mean": in_a_session("mean", WRITERS["vector"], 2),
        "mean, with a clinic that leaves": in_a_session("mean", WRITERS["vector"], 3, clinics=4, leaver=2),
        "mean, with two colluders": in_a_session("mean", WRITERS["vector"], clinics=4, colluders=2),
        "linear": in_a_session("linear", WRITERS["coef"]),
        "fedavg": in_a_session("fedavg", WRITERS["state_dict"]),
        "fedadam": in_a_session("fedadam", WRITERS["delta"], 3),
        "fedavgm": in_a_session("fedavgm", WRITERS["delta"], 2),
        "gradient_step": in_a_session("gradient_step", WRITERS["gradient"], 2),
        "scaffold": in_a_session("scaffold", WRITERS["delta with control"], 3),
        "median of groups": in_a_session("median", WRITERS["vector"], 2, clinics=10),
        "sum": in_a_session("sum", WRITERS["sums"]),
        "own sum": in_a_session("own", lambda random, rows, replies: {"sums": {"cases": 30, "rows": rows}}),
        "logistic_newton": in_a_session("logistic_newton", newton, 3),
        "boosting_split": in_a_session("boosting_split", WRITERS["candidates"]),
        "metrics": in_a_session("metrics", groups),
        "a run of logistic": in_a_simulation("logistic", "scaffold", rounds=2),
        "a run of logistic under the median": in_a_simulation("logistic", "median", 9, rounds=1),
        "a run of boosting": in_a_simulation("boosting", rounds=4, options={"parallel_trees": 2, "max_depth": 2}),
    }
    write_json("secure.json.gz", {name: overheard(run) for name, run in runs.items()})


def write_models():
    stored = {}
    private = {"model": "logistic", "rounds": 3, "secure": True, "epsilon": 8}
    for name, arguments in (SIMULATIONS | {"private": private}).items():
        result = train(**arguments)
        with tempfile.TemporaryDirectory() as folder:
            result.model.save(folder)
            text = (Path(folder) / "model.json").read_text()
        rows = pd.read_csv(rows_for(arguments.get("task")), nrows=KEPT_ROWS)
        stored[name] = {
            "file": text,
            "predictions": result.model.predict(rows).to_dict("list"),
            "weights": result.weights().to_dict("list") if name in ("fedcrf", "fedoui", "own-context") else None,
        }
    write_json("models.json.gz", stored)


def write_folders(scratch):
    def us130(line):
        subprocess.run([sys.executable, "-m", "us130_app", *line.split()], cwd=scratch, check=True)

    shutil.copy(WARD, scratch)
    shutil.copy(team.__file__, scratch)
    pd.read_csv(WARD, nrows=KEPT_ROWS).drop(columns="died").to_csv(scratch / "new.csv", index=False)
    us130("new-task --data ward.csv --outcome died --site hospital --patient mrn --split part")
    us130(f"{RUN} --out run")
    us130(f"{COMPARE} --out compare")
    us130(f"describe {ON_THE_WARD} --out cohort")
    us130("predict --model run --data new.csv --out explained.csv --explain")
    us130("predict --model run --data new.csv --out adapted.csv --clinic east")
    us130("score run --test-data ward.csv --out board")
    us130(f"new-tool tool {NEW_TOOL}")
    for name in ("run", "compare", "cohort", "board", "tool"):
        shutil.copytree(scratch / name, STORED / name, ignore=shutil.ignore_patterns("vendor", "__pycache__"))
    for name in ("task.toml", "new.csv", "explained.csv", "adapted.csv"):
        shutil.copy(scratch / name, STORED)
    for page in STORED.glob("*/*.html"):
        page.write_bytes(re.sub(rb"(?<=;base64,)[A-Za-z0-9+/=]+", b"", page.read_bytes()))
    (rows,) = STORED.glob("tool/test_data/*.csv")
    rows.write_bytes(b"".join(rows.read_bytes().splitlines(keepends=True)[:601]))


if __name__ == "__main__":
    STORED.mkdir()  # fails if the files are there, so that nothing frozen is overwritten
    write_ward()
    write_plain_rounds()
    write_secure_runs()
    write_models()
    with tempfile.TemporaryDirectory() as folder:
        write_folders(Path(folder))
