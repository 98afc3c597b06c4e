"""The peers' side of the speed benchmark. It runs in .venv-peers, and each peer gets its input in the form it likes."""

import importlib.util
import os
import sys
import types
from functools import partial

import numpy as np
import torch
from contenders import ITERATIONS, RADIUS, attackers, serve
from flwr.app import ArrayRecord, RecordDict
from flwr.common import bytes_to_ndarray, ndarray_to_bytes
from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
from flwr.common.secure_aggregation.quantization import dequantize, quantize
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from flwr.server.strategy import aggregate as flower
from flwr.serverapp.strategy.multikrum import select_multikrum
from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper

#: The defaults of Flower's SecAgg+.
MAX_WEIGHT, CLIP, LEVELS, MODULUS = 1000, 8.0, 2**22, 2**32


def import_byzfl():
    """ByzFL's package imports its whole training framework; only its aggregators are wanted."""
    package = types.ModuleType("byzfl")
    package.__path__ = importlib.util.find_spec("byzfl").submodule_search_locations
    sys.modules.setdefault("byzfl", package)
    from byzfl.aggregators import aggregators, preaggregators

    return aggregators, preaggregators


def flower_secure_sum(results, at_a_clinic):
    """Flower's own functions for the arrays, as its SecAgg+ calls them when every client is every other's neighbour.

    Keys, secret shares and messages are left out. Each client also adds a mask of its own, which the server takes off.
    """
    clients = range(len(results))
    seeds = {(low, high): os.urandom(32) for low in clients for high in clients if low <= high}

    def masked(client):
        arrays, size = results[client]
        weight = round(size / MAX_WEIGHT * LEVELS)
        words = quantize(arithmetic.parameters_multiply(arrays, weight / LEVELS), CLIP, LEVELS)
        words = arithmetic.factor_combine(weight, words)
        for other in clients:
            seed = seeds[min(client, other), max(client, other)]
            apply = arithmetic.parameters_addition if client >= other else arithmetic.parameters_subtraction
            words = apply(words, pseudo_rand_gen(seed, MODULUS, arithmetic.get_parameters_shape(words)))
        return [ndarray_to_bytes(array) for array in arithmetic.parameters_mod(words, MODULUS)]

    def unmasked(sent):
        total = [bytes_to_ndarray(array) for array in sent[0]]
        for arrays in sent[1:]:
            total = arithmetic.parameters_addition(total, [bytes_to_ndarray(array) for array in arrays])
        for client in clients:
            mask = pseudo_rand_gen(seeds[client, client], MODULUS, arithmetic.get_parameters_shape(total))
            total = arithmetic.parameters_subtraction(total, mask)
        weight, total = arithmetic.factor_extract(arithmetic.parameters_mod(total, MODULUS))
        means = dequantize(total, CLIP, LEVELS)
        for mean in means:
            mean -= (len(results) - 1) * CLIP
            mean *= LEVELS / weight
        return means

    return partial(masked, 0) if at_a_clinic else partial(unmasked, [masked(client) for client in clients])


def peers(models, sizes):
    byzfl, before_byzfl = import_byzfl()
    tenth = attackers(models)
    results = [(list(model.values()), n) for model, n in zip(models, sizes, strict=True)]
    records = [RecordDict({"arrays": ArrayRecord(list(model.values()))}) for model in models]
    tensors = [{name: torch.from_numpy(values) for name, values in model.items()} for model in models]
    matrix = np.stack([np.concatenate([values.ravel() for values in model.values()]) for model in models])

    def nvflare():
        helper = WeightedAggregationHelper()
        for index, (model, n) in enumerate(zip(tensors, sizes, strict=True)):
            helper.add(model, n, str(index), 1)
        return helper.get_result()

    def mixed_median(rows):
        return byzfl.Median()(before_byzfl.NNM(tenth)(rows))

    calls = {
        "mean/Flower": lambda: flower.aggregate(results),
        "mean/NVFlare (torch)": nvflare,
        "median/Flower": lambda: flower.aggregate_median(results),
        "median/ByzFL": lambda: byzfl.Median()(matrix),
        "trimmed_mean/Flower": lambda: flower.aggregate_trimmed_avg(results, tenth / len(models)),
        "trimmed_mean/ByzFL": lambda: byzfl.TrMean(tenth)(matrix),
        "krum/Flower": lambda: flower.aggregate_krum(results, tenth, 0),
        "krum/Flower serverapp": lambda: select_multikrum(records, tenth, 1),
        "bulyan/Flower": lambda: flower.aggregate_bulyan(list(results), tenth, flower.aggregate_krum, to_keep=0),
    }
    for peer, rows in {"ByzFL": matrix, "ByzFL (torch)": torch.from_numpy(matrix)}.items():
        calls[f"geometric_median/{peer}"] = partial(byzfl.GeometricMedian(), rows)
        calls[f"centered_clipping/{peer}"] = partial(byzfl.CenteredClipping(L=ITERATIONS, tau=RADIUS), rows)
        calls[f"mixed_median/{peer}"] = partial(mixed_median, rows)
    return {name: lambda call=call: call for name, call in calls.items()} | {
        "masking/Flower": partial(flower_secure_sum, results, at_a_clinic=True),
        "unmasking/Flower": partial(flower_secure_sum, results, at_a_clinic=False),
    }


if __name__ == "__main__":
    serve(peers)
