"""The exact model's sums skip the zeros of rare columns, and still equal the plain formulas."""

import numpy as np
import pytest
from scipy.special import expit

from clients import InputError, newton_statistics
from clients.learners.linear.newton_sums import NewtonSums
from clients.targets.base import Outcomes
from clients.targets.binary import Binary


@pytest.mark.parametrize("shares", [[0.02, 1, 0, 0.05, 0.5, 0.08], [1, 1], [0.03, 0.03], []])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, int])
def test_they_equal_the_plain_formulas_whichever_columns_are_rare(shares, dtype, monkeypatch):
    monkeypatch.setattr("clients.learners.linear.newton_sums._PATIENTS_AT_ONCE", 70)
    random, shape = np.random.default_rng(0), (600, len(shares))
    features = (random.normal(2, 2, shape) * (random.random(shape) < shares)).astype(dtype)
    labels, patients, at = (
        random.integers(2, size=600),
        random.integers(250, size=600),
        random.normal(size=1 + shape[1]),
    )
    rows = np.column_stack([np.ones(600), features])
    risks = expit(rows @ at)
    by_patient = np.array([(labels - risks)[patients == one] @ rows[patients == one] for one in set(patients)])
    expected = {
        "n_samples": 600,
        "gradient": (labels - risks) @ rows,
        "hessian": rows.T * (risks * (1 - risks)) @ rows,
        "loss": -np.log(expit((2 * labels - 1) * (rows @ at))).sum(),
        "patient_products": by_patient.T @ by_patient,
    }
    found = NewtonSums(features, Binary("y"), Outcomes(labels), patients).at(at)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-10, atol=1e-10)


def test_coefficients_of_another_length_are_refused():
    with pytest.raises(InputError, match="a column for each coefficient"):
        newton_statistics(np.ones((4, 2)), np.zeros(4), np.zeros(4))
