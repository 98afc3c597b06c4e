"""Our side of the speed benchmark, and the worker that times either side when it is told to.

Flower and the FL-Net SDK cannot share an environment, so each side has a process of its own. A job is named
"operation/contender". Making it prepares its input and gives the call that is timed.
"""

import itertools
import json
import os
import sys
import time
import tracemalloc
from functools import cache, partial
from statistics import median

import numpy as np

TENSORS = 20
MAIN_RULES = ["mean", "median", "trimmed_mean", "krum", "geometric_median"]
#: Centered clipping's. The clients lie further apart than this, so every step clips.
RADIUS, ITERATIONS = 100.0, 3


def workload(clients, parameters):
    """Seeded float32 state dicts that lie near one another, as trained models do."""
    random = np.random.default_rng(0)
    shape = (parameters // TENSORS // 100, 100)
    shared = {f"layer{i}.weight": random.standard_normal(shape, np.float32) for i in range(TENSORS)}
    models = [
        {name: base + 0.1 * random.standard_normal(shape, np.float32) for name, base in shared.items()}
        for _ in range(clients)
    ]
    return models, random.integers(100, 1000, clients).tolist()


def attackers(models):
    return max(len(models) // 10, 1)


def our_round(models, sizes, operation, fast, device="cpu"):
    """The whole `aggregate` call, with the extra `fast` or without."""
    import aggregators

    tenth = attackers(models)
    name, options = {
        "trimmed_mean": ("trimmed_mean", {"trim": tenth}),
        "krum": ("krum", {"f": tenth}),
        "bulyan": ("bulyan", {"f": tenth}),
        "centered_clipping": ("centered_clipping", {"radius": RADIUS, "iterations": ITERATIONS}),
        "mixed_median": ("median", {"mix": tenth}),
    }.get(operation, (operation, {}))
    aggregator = aggregators.create(name, device=device, **options)
    payloads = [{"n_samples": n, "state_dict": model} for model, n in zip(models, sizes, strict=True)]

    def call():
        os.environ["FLNET_FAST"] = "1" if fast else "0"
        reply = aggregator.aggregate(payloads, len(payloads))
        if failures := [note for note in reply["report"]["notes"] if "so this round ran on" in note]:
            sys.exit(f"{operation} fell back, so its time would be another path's: {failures[0]}")
        return reply

    return call


def our_secure_sum(models, sizes, at_a_clinic):
    """One clinic's checking and masking of its payload; or the coordinator's round on all masked payloads."""
    import aggregators
    from aggregators.coordinator.masking import SecureSum
    from aggregators.coordinator.stopping import EarlyStopping
    from clients.privacy.masking import Masking

    clinics = {name: Masking(name, 1, {}) for name in (f"clinic {place}" for place in range(len(models)))}
    greetings = {name: clinic.greeting({"plan": {}}) for name, clinic in clinics.items()}
    keys = {name: greeting["public_key"] for name, greeting in greetings.items()}
    for name, clinic in clinics.items():
        clinic.enrol(keys, greetings[name]["plan"], clinics)

    def masked(place, exchange):
        name, payload = list(clinics)[place], {"n_samples": sizes[place], "state_dict": models[place]}
        return {"client_id": name} | clinics[name].masked("mean", payload, 1, exchange)

    if at_a_clinic:
        exchanges = itertools.count(1)
        return lambda: masked(0, next(exchanges))
    sent = [masked(place, 1) for place in range(len(models))]
    coordinator, aggregator = SecureSum(clinics["clinic 0"].roster), aggregators.create("mean", device="cpu")
    return lambda: coordinator.aggregate(coordinator.receive(sent, 1), aggregator, None, EarlyStopping())


def ours(models, sizes):
    tenth = attackers(models)

    def layers():
        return (np.stack([model[name] for model in models]) for name in models[0])

    plain = {
        "mean/reading the inputs once": lambda: [tensor.max() for model in models for tensor in model.values()],
        "mean/numpy": lambda: [np.average(stack, 0, np.float32(sizes)) for stack in layers()],
        "median/numpy": lambda: [np.median(stack, axis=0) for stack in layers()],
        "trimmed_mean/numpy": lambda: [np.sort(stack, axis=0)[tenth:-tenth].mean(axis=0) for stack in layers()],
    }
    jobs = {name: lambda call=call: call for name, call in plain.items()}
    for rule in (*MAIN_RULES, "bulyan", "centered_clipping", "mixed_median"):
        jobs[f"{rule}/ours with fast"] = partial(our_round, models, sizes, rule, fast=True)
        jobs[f"{rule}/ours"] = partial(our_round, models, sizes, rule, fast=False)
    return jobs | {
        "masking/ours": partial(our_secure_sum, models, sizes, at_a_clinic=True),
        "unmasking/ours": partial(our_secure_sum, models, sizes, at_a_clinic=False),
    }


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def interleaved(jobs, repeats):
    """Each job's median time, after one lap to warm up."""
    laps = [[seconds(job) for job in jobs] for _ in range(repeats + 1)][1:]
    return [median(times) for times in zip(*laps, strict=True)]


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def serve(side):
    """Print the names of the side's jobs. Then answer each line of input, [measure, name], with a number."""
    answers, sys.stdout = sys.stdout, sys.stderr
    jobs = side(*workload(*map(int, sys.argv[1:])))
    made = cache(lambda name: jobs[name]())
    print(json.dumps(list(jobs)), file=answers, flush=True)
    for line in sys.stdin:
        measure, name = json.loads(line)
        print({"seconds": seconds, "peak": peak_bytes}[measure](made(name)), file=answers, flush=True)


if __name__ == "__main__":
    serve(ours)
