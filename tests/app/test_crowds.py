"""What many clinics share, to save time, must not let one pass for another."""

import gc
import sys

import pytest
from helpers import aggregate, column

from us130_app import run_local


def test_options_that_only_equal_the_last_payloads_are_still_checked():
    payloads = [{"n_samples": 1, "vector": [1], "options": {"min_clients": value}} for value in (1, True, 1, 0, 1)]
    assert column(aggregate("mean", payloads, min_clients=1), "accepted") == [True, False, True, False, True]


@pytest.mark.timeout(30)  # a lost notice would cost a minute
def test_a_crowd_leaves_the_interpreters_settings_as_they_were():
    def settings():
        return sys.getswitchinterval(), gc.get_threshold()

    before = settings()
    results = run_local(lambda session, x: (session.send("sum", {"sums": {"x": x}})["sums"]["x"], settings()), [1] * 32)
    ((total, during),) = set(results.values())
    assert (total, during != before, settings()) == (32, True, before)
