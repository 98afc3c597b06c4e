"""What the frozen tests and the script that wrote their files have in common."""

import base64
import gzip
import json
from pathlib import Path

import numpy as np

import aggregators

# isort: split
from pyfedappwrap.engine.federated import FLNetMessageMetaDTO

STORED = Path(__file__).parent / "stored"
#: Synthetic encounters. Every stored run was trained on this file, so none depends on today's generator.
ROWS = STORED / "tool/test_data/synthetic.csv"
RUN = "run --model logistic-exact --data rows.csv --clinics 3 --partition size-skew --seed 1"
COMPARE = "compare --models logistic --aggregators mean --data rows.csv --clinics 2 --rounds 2 --seed 1 --seeds 2"
PROSE = object()


def read_json(path):
    content = path.read_bytes()
    return json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)


class Engine(dict):
    """Collects what `register_all` registers."""

    def register_aggregator(self, aggregator, key):
        self[key] = aggregator


def registered(extra=None):
    engine = Engine()
    aggregators.register_all(engine, extra)
    return engine


def meta_for(name, number):
    return FLNetMessageMetaDTO(communicationId=f"frozen-round-{number}", fromClientId="a", toAggregator=name)


def replies_of(aggregator, name, rounds):
    """Payloads and replies pass through JSON, as they do between a clinic and the coordinator."""
    replies = []
    for number, payloads in enumerate(json.loads(json.dumps(rounds)), 1):
        reply = aggregator.aggregate(payloads, len(payloads), meta_for(name, number))
        replies.append(json.loads(json.dumps(reply, allow_nan=False)))
    return replies


def packed_values(packed):
    return np.frombuffer(base64.b64decode(packed["data"]), np.dtype(packed["dtype"]).newbyteorder("<"))


def assert_holds(found, expected, tolerance, where="it"):
    """`found` has at least the keys of `expected`, with the same values. `PROSE` stands for any sentence."""
    if expected is PROSE:
        assert isinstance(found, str), f"{where} is not text"
        assert found, f"{where} is empty"
    elif isinstance(expected, dict):
        assert isinstance(found, dict), f"{where} is not a dict"
        assert found.keys() >= expected.keys(), f"{where} lacks {expected.keys() - found.keys()}"
        for key, value in expected.items():
            if key == "data" and "__packed__" in expected:
                np.testing.assert_allclose(
                    packed_values(found), packed_values(expected), tolerance, tolerance, err_msg=where
                )
            else:
                assert_holds(found[key], value, tolerance, f"{where}.{key}")
    elif isinstance(expected, list):
        assert isinstance(found, list), f"{where} is not a list"
        assert len(found) == len(expected), f"{where} has {len(found)} items, not {len(expected)}"
        for place, (item, value) in enumerate(zip(found, expected, strict=True)):
            assert_holds(item, value, tolerance, f"{where}[{place}]")
    elif isinstance(expected, float):
        assert isinstance(found, int | float), f"{where} is {found!r}, not a number"
        assert abs(found - expected) <= tolerance * (1 + abs(expected)), f"{where} is {found}, not {expected}"
    else:
        assert found == expected, f"{where} is {found!r}, not {expected!r}"


def assert_has_keys(found, expected, where="it"):
    """At every depth, `found` has at least the keys of `expected`. A list is judged by its first item."""
    if isinstance(expected, dict):
        assert isinstance(found, dict), f"{where} is not a dict"
        assert found.keys() >= expected.keys(), f"{where} lacks {expected.keys() - found.keys()}"
        for key, value in expected.items():
            assert_has_keys(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert isinstance(found, list), f"{where} is not a list"
        if expected and isinstance(expected[0], dict):
            assert found, f"{where} is empty"
            assert_has_keys(found[0], expected[0], f"{where}[0]")
