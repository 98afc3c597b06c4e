"""One side of the speed benchmark, as a worker that times what it is told to.

Flower and the FL-Net SDK cannot share an environment, so each side has a process of its own.
"""

import importlib.util
import json
import sys
import time
import tracemalloc
import types

import numpy as np

TENSORS = 20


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


def ours(models, sizes):
    import aggregators
    from aggregators.kernels.devices import cuda_available

    payloads = [{"n_samples": n, "state_dict": model} for model, n in zip(models, sizes, strict=True)]
    tenth = max(len(models) // 10, 1)
    options = {
        "mean": {},
        "median": {},
        "trimmed_mean": {"trim": tenth},
        "krum": {"f": tenth},
        "geometric_median": {},
    }

    def call(name, device):
        aggregator = aggregators.create(name, device=device, **options[name])
        return lambda: aggregator.aggregate(payloads, len(payloads))

    def layers():
        return (np.stack([model[name] for model in models]) for name in models[0])

    jobs = {f"{name}/ours": call(name, "cpu") for name in options}
    if cuda_available():
        jobs |= {f"{name}/ours on CUDA": call(name, "cuda") for name in options}
    return jobs | {
        "read once/numpy": lambda: [tensor.max() for model in models for tensor in model.values()],
        "mean/numpy": lambda: [np.average(stack, 0, np.float32(sizes)) for stack in layers()],
        "median/numpy": lambda: [np.median(stack, axis=0) for stack in layers()],
        "trimmed_mean/numpy": lambda: [np.sort(stack, axis=0)[tenth:-tenth].mean(axis=0) for stack in layers()],
    }


def peers(models, sizes):
    import torch
    from flwr.app import ArrayRecord, RecordDict
    from flwr.server.strategy import aggregate as flower
    from flwr.serverapp.strategy.multikrum import select_multikrum
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper

    # ByzFL's package imports its whole training framework; only its aggregators are wanted.
    package = types.ModuleType("byzfl")
    package.__path__ = importlib.util.find_spec("byzfl").submodule_search_locations
    sys.modules.setdefault("byzfl", package)
    from byzfl.aggregators import aggregators as byzfl

    # Each peer gets its input ready-made, in the form that suits it best.
    tenth = max(len(models) // 10, 1)
    results = [(list(model.values()), n) for model, n in zip(models, sizes, strict=True)]
    records = [RecordDict({"arrays": ArrayRecord(list(model.values()))}) for model in models]
    tensors = [{name: torch.from_numpy(values) for name, values in model.items()} for model in models]
    matrix = np.stack([np.concatenate([values.ravel() for values in model.values()]) for model in models])

    def nvflare():
        helper = WeightedAggregationHelper()
        for index, (model, n) in enumerate(zip(tensors, sizes, strict=True)):
            helper.add(model, n, str(index), 1)
        return helper.get_result()

    return {
        "mean/Flower": lambda: flower.aggregate(results),
        "mean/NVFlare (torch)": nvflare,
        "median/Flower": lambda: flower.aggregate_median(results),
        "median/ByzFL": lambda: byzfl.Median()(matrix),
        "trimmed_mean/Flower": lambda: flower.aggregate_trimmed_avg(results, tenth / len(models)),
        "trimmed_mean/ByzFL": lambda: byzfl.TrMean(tenth)(matrix),
        "krum/Flower": lambda: flower.aggregate_krum(results, tenth, 0),
        "krum/Flower serverapp": lambda: select_multikrum(records, tenth, 1),
        "geometric_median/ByzFL": lambda: byzfl.GeometricMedian()(matrix),
        "geometric_median/ByzFL (torch)": lambda: byzfl.GeometricMedian()(torch.from_numpy(matrix)),
    }


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    side, clients, parameters = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr
    jobs = {"ours": ours, "peers": peers}[side](*workload(int(clients), int(parameters)))
    print(json.dumps(list(jobs)), file=answers, flush=True)
    for line in sys.stdin:
        measure, name = json.loads(line)
        print({"seconds": seconds, "peak": peak_bytes}[measure](jobs[name]), file=answers, flush=True)
