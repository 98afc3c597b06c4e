import json

import numpy as np
from hypothesis import settings

import aggregators
from aggregators.sdk import FLNetSerializer
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.us130.task import US130

DEEP = settings.default.max_examples > 100
ROBUST = [
    "median",
    "trimmed_mean",
    "geometric_median",
    "krum",
    "multi_krum",
    "bulyan",
    "clipped_mean",
    "centered_clipping",
]


def aggregate(name, payloads, meta=None, **options):
    return aggregators.create(name, **options).aggregate(payloads, len(payloads), meta)


def vectors(rows, **fields):
    return [{"n_samples": 10, "vector": row, **fields} for row in rows]


def through_the_wire(value):
    serializer = FLNetSerializer()
    return serializer.deserialize(json.loads(json.dumps(serializer.serialize(value), allow_nan=False)))


def result_of(reply):
    """The reply without its report, as text: equal only if bit-identical."""
    return json.dumps(FLNetSerializer().serialize({k: v for k, v in reply.items() if k != "report"}), sort_keys=True)


def column(reply, name):
    return [line[name] for line in reply["report"]["clients"]]


def flat(state):
    return np.concatenate([np.ravel(state[name]) for name in sorted(state)])


class Registry(dict):
    """Collects what `register_all` registers."""

    def __init__(self, extra=None):
        aggregators.register_all(self, extra)

    def register_aggregator(self, aggregator, key):
        self[key] = aggregator


def plan_for(model, aggregator=None, options=None, *, task=US130, exchanges=None, evaluates=False, **settings):
    spec = RunSpec(model=model, aggregator=aggregator, options=options, **settings)
    return Plan.of(spec, task, exchanges=exchanges, evaluates=evaluates)
