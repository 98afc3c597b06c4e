"""What the frozen tests and the script that wrote their files have in common."""

import base64
from pathlib import Path

import fd30137_team as team
import numpy as np

import us130_app
from aggregators import SumAggregator

STORED = Path(__file__).parent / "stored"
#: Made-up stays at three hospitals of unequal size, with patient ids and a split column.
WARD = STORED / "ward.csv"
#: Made-up rows of US-130, which the first release stored.
ENCOUNTERS = Path(__file__).parents[1] / "release/stored/tool/test_data/synthetic.csv"
HOSPITALS = ["east", "north", "south"]

ON_THE_WARD = "--task task.toml --data ward.csv"
RUN = f"run {ON_THE_WARD} --model logistic-exact --leave-one-out --seed 1"
COMPARE = f"compare {ON_THE_WARD} --models logistic --aggregators fd30137_team:FAIR --rounds 2 --seed 1 --seeds 2"
NEW_TOOL = "--task fd30137_team:TASK --model fd30137_team:Descent --aggregator fd30137_team:FAIR --option q=2"

_SHORT = {"rounds": 3, "options": {"client.steps": 5}}
#: By name, the arguments of `train`.
SIMULATIONS = {
    "logistic": {"model": "logistic", **_SHORT},
    "svm": {"model": "svm", **_SHORT},
    "mlp": {"model": "mlp", "rounds": 2, "options": {"client.steps": 5, "client.hidden": 6}},
    "logistic-exact": {"model": "logistic-exact"},
    "forest": {"model": "forest", "options": {"client.trees": 12}},
    "boosting": {"model": "boosting", "rounds": 6, "options": {"parallel_trees": 3}},
    "scaffold": {"model": "logistic", "aggregator": "scaffold", **_SHORT},
    "scaffold-network": {"model": team.Plain, "aggregator": "scaffold", **_SHORT},
    "fedcrf": {"model": "logistic", "aggregator": "fedcrf", "rounds": 2, "options": {"clusters": 2}},
    "fedoui": {"model": "mlp", "aggregator": "fedoui", "rounds": 2, "options": {"client.steps": 5, "client.hidden": 6}},
    "fedavgm": {"model": "logistic", "aggregator": "fedavgm", **_SHORT},
    "qfedavg": {"model": "logistic", "aggregator": "qfedavg", **_SHORT},
    "centered_clipping": {"model": "svm", "aggregator": "centered_clipping", **_SHORT},
    "own-rule": {"model": "logistic", "aggregator": team.midhinge, **_SHORT},
    "own-context": {"model": "logistic", "aggregator": team.FAIR, "rounds": 3, "options": {"q": 3}},
    "own-signal": {"model": "logistic", "aggregator": team.BY_EVENTS, **_SHORT},
    "own-network": {"model": team.Embedded, "rounds": 2, "options": {"client.steps": 5, "client.prox_mu": 0.5}},
    "own-linear": {"model": team.RIDGE, "rounds": 1},
    "own-forest": {"model": team.WOODS},
    "own-sums": {"model": team.Centroids},
    "own-vector": {"model": team.Descent, "options": {"client.pace": 2}},
    "secure-scaffold": {"model": "logistic", "aggregator": "scaffold", "secure": True, **_SHORT},
    "secure-sums": {"model": team.Centroids, "secure": True},
    "readmission": {"model": "logistic-exact", "task": team.READMISSION},
}


def rows_for(task):
    return ENCOUNTERS if task is team.READMISSION else WARD


def train(task=team.TASK, **arguments):
    clinics = us130_app.partition(us130_app.load(rows_for(task), task=task))
    return us130_app.simulate(clinics, seed=1, baselines=False, **arguments)


class Prevalence(SumAggregator):
    def check(self, sums, state):
        if not 0 <= sums["cases"] <= sums["rows"]:
            raise ValueError("cases must lie between 0 and rows")

    def finalize(self, total, state):
        return {"prevalence": total["cases"] / total["rows"]}


def words_of(payload):
    return np.frombuffer(base64.b64decode(payload["masked_words"]), "<u8")


def with_words(payload, words):
    return payload | {"masked_words": base64.b64encode(words.astype("<u8").tobytes()).decode()}
