"""Screening on real data: python benchmarks/screening.py PART [--models M ...] [--clinics N ...] [--seeds S ...]

The parts print the figures of docs/robustness.md. `honest` counts false alarms on every partition, `attacks` sets
each lie against the honest clinics' own model, `limits` shows lies that pass, and `cost` times screening. They read
US130_DATA. `tables` counts false alarms on the tables in HEART_DATA and TABLES_DATA, with their own sites.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

import aggregators
import us130_app
from clients.learners.trees.forest import Forest, ForestLearner, grove_fit
from clients.learners.trees.leaves import Leaves
from clients.messages import checked
from clients.model.model import Model
from clients.run.clinic import digest
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.stage import Mods
from clients.targets.ranking import Ranking
from clients.tasks.cohort import Cohort
from us130_app.choices import PARTITIONS
from us130_app.evidence.screening import screened
from us130_app.runtime.federate import Fault, federate
from us130_app.simulation.attacks import ONLY_FOR, faults

FAMILIES = {"logistic-exact": "hessian", "boosting": "histograms", "forest": "trees"}
LIES = (
    *("label-flip", "shuffled-labels", "sign-flip", "inflate-hessian", "inflate-samples", "inflate-shuffled"),
    *("false-loss", "late-start", "under-the-test"),
)
#: By the number of clinics: their partition, and how many of the first ones lie.
SCENES = {5: ("iid", 1), 10: ("age", 2)}
TABLES = {
    "heart": "--outcome disease --site hospital",
    "opt": "--outcome Preg.ended...37.wk --site Clinic",
    "lung": "--outcome status --positive 2 --site inst",
    "covican": "--outcome copd --site redcap_data_access_group --patient record_id",
    "eicu_demo": "--outcome hospitaldischargestatus --positive Expired --site hospitalid --patient uniquepid",
}


class Trained(NamedTuple):
    model: Model
    suspects: list[dict]
    unchecked: list[str]

    def figures(self, rows):
        auroc, _, brier = Ranking(self.model.probabilities(rows), rows.labels).figures()
        return np.array([auroc, brier])


@cache
def real():
    if (dataset := us130_app.load()).synthetic:
        sys.exit("This benchmark needs the real data: set US130_DATA.")
    return dataset


def plan_for(federation, model, screen, seed):
    return Plan.of(RunSpec(model=model, options={"screen": screen}, seed=seed), federation.dataset.task)


def grow_trees_quickly():
    """With the baselines' grower, whose trees are alike in distribution; and only once for the same rows and seed."""
    grow, grown = ForestLearner.grow, {}

    def remembered(self):
        key = self.job.client_id, self.job.seed, self.job.clinics, digest(self.cohort)
        if key not in grown:
            self.job = replace(self.job, baseline_of=1)
            grown[key] = grow(self), self.grown, self.fitted
        found, self.grown, self.fitted = grown[key]
        return found

    ForestLearner.grow = remembered


def train(federation, model, screen, seed=0, faulty=None, without=()):
    plan = plan_for(federation, model, screen, seed)
    run = federate({name: rows for name, rows in federation.clinics.items() if name not in without}, plan, faulty)
    assert not run.failures, run.failures
    found = screened(run.last_training_report, plan)["screening"] or {}
    return Trained(run.model, found.get("suspects", []), found.get("unchecked", []))


def without_a_liar(label, federation, model, seed, compare):
    """With `compare`, the unscreened model is trained too, and the two model files are compared byte by byte."""
    if model == "forest" and not compare:
        print(f"forest, {label}, seed {seed}: named {forest_suspects(federation, seed) or 'nobody'}", flush=True)
        return
    ours = train(federation, model, "drop", seed)
    same = ours.model.to_json() == train(federation, model, "off", seed).model.to_json() if compare else "not run"
    print(f"{model}, {label}, seed {seed}: named {ours.suspects or 'nobody'}; same model: {same}", flush=True)


def forest_suspects(federation, seed):
    """The same vote without the SDK. Among 130 clinics it saves minutes, since the forest is then read only once."""
    plan, clinics = plan_for(federation, "forest", "drop", seed), federation.readable
    learners = {name: ForestLearner(rows, plan.job(name, len(clinics))) for name, rows in clinics.items()}
    server = aggregators.create("forest_union", screen="drop")
    reply = server.aggregate([learner.payload() | {"client_id": name} for name, learner in learners.items()])
    forest, leaves = checked(Forest, reply), Leaves(Cohort.joined(list(clinics.values())).design())
    members = iter(forest.forest)
    risks = [np.mean([leaves.probabilities(next(members).arrays) for _ in range(n)], axis=0) for n in reply["groves"]]
    parts = np.split(np.array(risks), np.cumsum([len(rows) for rows in clinics.values()])[:-1], axis=1)
    verdicts = [
        grove_fit(own, rows.labels) | {"client_id": name, "n_features": forest.n_features}
        for own, (name, rows) in zip(parts, clinics.items(), strict=True)
    ]
    return server.aggregate(verdicts)["report"]["screening"]["suspects"]


def honest(asked):
    for seed, clinics, scheme in product(asked.seeds, asked.clinics or (5, 10, 130), asked.partitions):
        federation = us130_app.partition(real(), clinics, scheme, seed=seed)
        for model in asked.models:
            without_a_liar(f"{clinics} clinics, {scheme}", federation, model, seed, asked.compare)


def tables(asked):
    for name in asked.tables:
        path = os.environ["HEART_DATA"] if name == "heart" else f"{os.environ['TABLES_DATA']}/{name}.csv"
        with tempfile.TemporaryDirectory() as folder:
            draft = [sys.executable, "-m", "us130_app", "new-task", "--data", path, "--out", f"{folder}/task.toml"]
            subprocess.run([*draft, *TABLES[name].split()], check=True, capture_output=True)
            dataset = us130_app.load(path, task=f"{folder}/task.toml")
        federation = us130_app.partition(dataset)
        for model in asked.models:
            # The sites are given, so a seed changes only the trees.
            for seed in asked.seeds[: 1 if model == "logistic-exact" else None]:
                without_a_liar(f"{name}, {len(federation.readable)} sites", federation, model, seed, asked.compare)
            for site in federation.readable if len(federation.readable) == 4 else ():
                flipped = faults(federation.clinics, [site], "label-flip", plan_for(federation, model, "warn", 0))
                found = [one["clinic"] for one in train(federation, model, "warn", 0, flipped).suspects]
                print(f"  with the outcome flipped at {site}: named {found}", flush=True)


def attacks(asked):
    for clinics in asked.clinics or SCENES:
        scheme, count = SCENES[clinics]
        for seed in asked.seeds:
            federation = us130_app.partition(real(), clinics, scheme, seed=seed)
            liars = list(federation.readable)[:count]
            for model in asked.models:
                goal = train(federation, model, "off", seed, without=liars).figures(federation.test)
                print(f"{model}, {count} of {clinics}, seed {seed}, the honest alone: {goal.round(4)}", flush=True)
                for lie in (lie for lie in asked.lies if FAMILIES[model] in ONLY_FOR.get(lie, FAMILIES.values())):
                    lying = partial(faults, federation.clinics, liars, lie, plan_for(federation, model, "off", seed))
                    ours = train(federation, model, "drop", seed, lying())
                    named = {one["clinic"]: (one["round"], one["cause"]) for one in ours.suspects}
                    line = f"  {lie}: less the honest {(ours.figures(federation.test) - goal).round(4)}"
                    line += f"; liars named {[named[name] for name in liars if name in named]}"
                    line += f"; honest named {sorted(named.keys() - set(liars))}"
                    if asked.compare and named:
                        warned = train(federation, model, "warn", seed, lying())
                        line += f"; under warn {warned.figures(federation.test).round(4)}"
                        line += f", named {[one['clinic'] for one in warned.suspects]}"
                    print(line, flush=True)


def limits(asked):
    """Lies in the exact model that no vote finds."""

    def events_where(words, cohort):
        columns = [any(word in name for word in words) for name in cohort.task.column_names]
        return replace(cohort, labels=cohort.labels | cohort.design()[:, columns].any(axis=1))

    def tilting(message, send):
        """Pushes only the intercept up. The loss is tilted to match, or convexity would expose the lie."""
        tilt = tilted.setdefault("tilt", 4 * message["hessian"][0])
        loss = message["loss"] + 1e6 - tilt @ tilted.get("point", 0 * tilt)
        reply = send(message | {"gradient": message["gradient"] + tilt, "loss": loss})
        tilted["point"] = np.array(reply["coefficients"])
        return reply

    federation, tilted = us130_app.partition(real(), 5), {}
    ours = train(federation, "logistic-exact", "drop", faulty={"clinic_001": Fault(mods=Mods(training=[tilting]))})
    risk = ours.model.probabilities(federation.test).mean()
    print(f"1 of 5, a false event rate: {ours.figures(federation.test).round(4)}, mean risk {risk:.3f}")
    print(f"  named {ours.suspects}", flush=True)
    for clinics, words in ((5, ["race: Asian"]), (10, ["age: 20-29", "age: 30-39"])):
        scheme, count = SCENES[clinics]
        federation = us130_app.partition(real(), clinics, scheme)
        liars, task = list(federation.readable)[:count], federation.dataset.task
        lie = dict.fromkeys(liars, Fault(partial(events_where, words)))
        for label, faulty in (("no lie", None), (f"events for all of {words}", lie)):
            ours = train(federation, "logistic-exact", "drop", faulty=faulty)
            ratios = ours.model.predictor.odds_ratios(task).set_index("feature")["odds_ratio"]
            shown = ratios[[any(word in name for word in words) for name in ratios.index]].round(2).to_dict()
            print(f"{count} of {clinics}, {label}: {ours.figures(federation.test).round(4)}, {shown}")
            print(f"  named {ours.suspects}; unchecked {ours.unchecked}", flush=True)


def cost(asked):
    """In CPU seconds, which other work on the machine disturbs least. The runs take turns, and the best counts."""
    for clinics in asked.clinics or (5, 130):
        federation = us130_app.partition(real(), clinics)
        for model in asked.models:
            seconds, files = {"off": [], "drop": []}, set()
            for screen in [*seconds] * len(asked.seeds):
                started = time.process_time()
                trained = train(federation, model, screen)
                seconds[screen].append(time.process_time() - started)
                files.add(trained.model.to_json())
            off, on = map(min, seconds.values())
            line = f"{model}, {clinics} clinics: {off:.2f} s, screened {on:.2f} s, ratio {on / off:.2f}"
            print(f"{line}; same model: {len(files) == 1}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (honest, tables, attacks, limits, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--clinics", nargs="+", type=int)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--lies", nargs="+", default=LIES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for cost, one for each repeat")
    parser.add_argument("--partitions", nargs="+", choices=PARTITIONS, default=PARTITIONS)
    parser.add_argument("--compare", action="store_true", help="train without dropping anyone too")
    parser.add_argument("--quick-trees", action="store_true", help=grow_trees_quickly.__doc__)
    asked = parser.parse_args()
    if asked.quick_trees:
        grow_trees_quickly()
    parts[asked.part](asked)
