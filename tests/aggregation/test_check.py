"""`check_aggregator` tells hiding a NaN from leaving its payload out, wherever a draft puts its result."""

import numpy as np
import pytest

from aggregators import pack, unpack
from aggregators.testing import check_aggregator

NAN_PROPERTY = "a NaN in any field, or a missing one, spoils nothing"
ROWS = [[1.0, 2.0, 3.0], [2.0, 5.0, 1.0], [4.0, 3.0, 8.0], [7.0, 9.0, 5.0]]


def draft(answer, hides):
    def read(payload):
        try:
            row = unpack({"vector": payload["vector"]})["vector"]
        except (KeyError, TypeError, ValueError):
            return None
        row = np.nan_to_num(row) if hides else row
        return row if row.shape == (3,) and (np.abs(row) < 1e100).all() else None

    class Draft:
        def aggregate(self, data, n_clients, meta=None):
            rows = [read(payload) for payload in data]
            if all(row is None for row in rows):
                raise KeyError("vector")
            return answer(np.sort([row for row in rows if row is not None], axis=0).mean(axis=0), rows)

    return Draft


def nan_finding(factory, payloads):
    return check_aggregator(factory, payloads, examples=1, raise_on_failure=False).findings[NAN_PROPERTY]


ANSWERS = {
    "the key it was sent": lambda mean, rows: {"vector": mean.tolist()},
    "another key": lambda mean, rows: {"mean": mean.tolist()},
    "an array": lambda mean, rows: {"global_model": mean},
    "packed": lambda mean, rows: {"global_model": pack(mean)},
    "no key": lambda mean, rows: mean.tolist(),
    "nested, beside n_clients": lambda mean, rows: {"result": {"mean": mean.tolist(), "n_clients": len(rows)}},
    "beside a count of the left out": lambda mean, rows: {
        "mean": mean.tolist(),
        "left_out": sum(row is None for row in rows),
    },
    "beside a figure for each client": lambda mean, rows: {
        "mean": mean.tolist(),
        "norms": [0.0 if row is None else float(np.linalg.norm(row)) for row in rows],
    },
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_only_the_draft_that_hides_a_nan_fails(answer):
    payloads = [{"n_samples": 2, "vector": row} for row in ROWS]
    assert nan_finding(draft(ANSWERS[answer], hides=False), payloads) is None
    assert "a NaN changed the result" in str(nan_finding(draft(ANSWERS[answer], hides=True), payloads))


@pytest.mark.parametrize(
    "vectors",
    [[np.array(row) for row in ROWS], [pack(np.array(row)) for row in ROWS], [ROWS[0]] * 4],
    ids=["arrays", "packed", "all equal"],
)
def test_a_hidden_nan_is_found_with_any_payloads_of_a_teams_own(vectors):
    payloads = [{"n_samples": 2, "vector": vector} for vector in vectors]
    assert nan_finding(draft(ANSWERS["another key"], hides=False), payloads) is None
    assert "a NaN changed the result" in str(nan_finding(draft(ANSWERS["another key"], hides=True), payloads))


def test_the_whole_check_passes_the_sound_draft_and_fails_the_other():
    answer = ANSWERS["nested, beside n_clients"]
    assert check_aggregator(draft(answer, hides=False), examples=10).passed
    with pytest.raises(AssertionError, match="a NaN changed the result"):
        check_aggregator(draft(answer, hides=True), examples=10)
