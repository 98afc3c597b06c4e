"""Features that give the outcome away are named, and honest ones are not."""

import re

import numpy as np
import pandas as pd
import pytest

import us130_app
from clients import Category, Number, Task
from us130_app.data.giveaways import giveaways, how_it_tells

ROWS = 300
DIED = (np.arange(ROWS) % 6 == 0).astype(int)
DAYS = np.random.default_rng(0).integers(1, 30, ROWS)


def slipped(values, *rows):
    return np.where(np.isin(np.arange(ROWS), rows), 1 - values, values)


def sentences(feature, cells, died=DIED):
    table = pd.DataFrame({"x": cells, "age": DAYS + 40, "died": died})
    return giveaways(us130_app.load(table, task=Task([feature, Number("age", centre=55, unit=9)], "died")).cohort)


@pytest.mark.parametrize("died", [DIED, 1 - DIED], ids=["rare", "common"])
@pytest.mark.parametrize(
    ("feature", "cells", "said"),
    [
        (Category("x", [0, 1]), slipped(DIED, 0, 1), "alone settles"),
        (Number("x"), slipped(DIED, 0, 6), "alone settles"),
        (Number("x", unit=9), DAYS * DIED, "alone settles"),
        (Number("x", unit=9), DAYS - 30 * DIED, "alone settles"),
        (Category("x", [0, 1, 2]), np.where(DIED, 1, 2 * (DAYS % 2)), "alone settles"),
        (Number("x", unit=9), np.where(DIED, DAYS, np.nan), "is filled only"),
        (Category("x", ["home"]), np.where((DIED == 0) & (DAYS > 12), "home", ""), "is filled only"),
        (Number("x", unit=9), np.where(slipped(DIED, 1, 2, 3, 4, 5), DAYS, np.nan), "by being filled or empty"),
        (Category("x", ["alive", "dead"]), np.where(DIED & (DAYS > 12), "dead", "alive"), "has a value with which"),
    ],
)
def test_a_giveaway_is_named_without_counts(feature, cells, said, died):
    [sentence] = sentences(feature, cells, died)
    assert re.fullmatch(rf"x \D*{said}\D*", sentence)


def test_the_sentence_names_the_outcome_for_which_a_column_is_filled():
    day = np.where(DIED, DAYS, np.nan)
    assert "outcome is yes" in sentences(Number("x", unit=9), day)[0]
    assert "outcome is no" in sentences(Number("x", unit=9), day, 1 - DIED)[0]


def test_rows_without_an_outcome_do_not_count():
    labels = np.where(DAYS < 10, -1, DIED)
    assert "alone settles" in how_it_tells(np.where(labels < 0, 1.0 - DIED, DIED), labels, ordered=False)
    assert how_it_tells(DAYS.astype(float), np.zeros(ROWS, int), ordered=True) is None


@pytest.mark.parametrize("rows", [8, 20, 40, 300])
def test_noise_raises_no_alarm(rows):
    random = np.random.default_rng(rows)
    for _ in range(300):
        labels = (random.random(rows) < random.choice([0.02, 0.2, 0.5, 0.95])).astype(int)
        values = random.integers(random.choice([2, 5, 30, 1000]), size=rows).astype(float)
        values[random.random(rows) < random.choice([0, 0.3, 0.9])] = np.nan
        assert how_it_tells(values, labels, ordered=random.random() < 0.5) is None


def test_a_strong_predictor_raises_no_alarm():
    random = np.random.default_rng(0)
    for _ in range(100):
        # Two standard deviations between the outcomes are an AUROC of 0.92.
        assert how_it_tells(random.normal(2 * DIED).round(1), DIED, ordered=True) is None
    assert how_it_tells(np.where(DIED, 1.0, DAYS % 2), DIED, ordered=False) is None  # half cannot have the outcome


def test_us130_raises_no_alarm(real):
    assert giveaways(real.cohort) == []
