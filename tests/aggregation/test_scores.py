"""Calibration and evaluation from histograms."""

import numpy as np
import pytest
from helpers import Registry, aggregate, column
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from clients.evaluation import metrics_payload, score_histograms
from clients.targets.ranking import evaluate


def rows(seed, count=4000, slope=2.0):
    random = np.random.default_rng(seed)
    scores = random.normal(-0.5, 0.5, count)
    return scores, (random.random(count) < expit(slope * scores - 1)).astype(int)


def payload(name, scores, labels):
    return score_histograms(scores, labels) | {"client_id": name, "n_samples": len(labels)}


def test_calibration_equals_platt_scaling_on_the_pooled_rows():
    parts = [rows(seed, 3000 * (seed + 1)) for seed in range(3)]
    reply = aggregate("calibration", [payload(i, *part) for i, part in enumerate(parts)])
    scores, labels = map(np.concatenate, zip(*parts, strict=True))
    pooled = LogisticRegression(C=1e9, tol=1e-10).fit(scores[:, None], labels)
    assert (reply["slope"], reply["intercept"]) == pytest.approx(
        (pooled.coef_.item(), pooled.intercept_.item()), abs=0.01
    )
    probabilities = expit(reply["slope"] * scores + reply["intercept"])
    precision, recall, _ = metrics.precision_recall_curve(labels, probabilities)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    assert metrics.f1_score(labels, probabilities >= reply["threshold"]) == pytest.approx(best, abs=0.003)


def test_calibration_never_reverses_the_ranking_and_survives_one_class():
    reversed_scores = aggregate("calibration", [payload(0, *rows(0, slope=-2))])
    assert reversed_scores["slope"] > 0
    assert "higher scores do not mean" in reversed_scores["report"]["notes"][0]
    scores, labels = rows(0)
    reply = aggregate("calibration", [payload(0, scores, 0 * labels)])
    assert 0 < expit(reply["slope"] * scores + reply["intercept"]).max() < 0.001 < reply["threshold"]


@pytest.mark.parametrize(
    ("name", "update"),
    [
        ("median", 1.0),
        ("trimmed_mean", 1.0),
        ("multi_krum", 50.0),
        ("geometric_median", 50.0),
        ("mean", np.nan),
    ],
)
def test_a_clinic_that_training_held_off_cannot_bend_calibration(name, update):
    def calibrate(last):
        registered, meta = Registry(), {"communication_id": f"run-{'a' * 16}-2"}
        updates = [[1.0, 0.0], [1.1, 0.1], [0.9, 0.1], [1.0, 0.2], [1.1, -0.1], [update, 0.0]]
        registered[name].aggregate(
            [{"client_id": i, "n_samples": 4000, "vector": v} for i, v in enumerate(updates)], 6, meta
        )
        reply = registered["calibration"].aggregate([payload(i, *rows(i)) for i in range(5)] + last, 6, meta)
        return reply["slope"], reply["intercept"], reply["threshold"]

    liar = payload(5, np.full(100_000, -20.0), np.ones(100_000, int))
    assert calibrate([liar]) == pytest.approx(calibrate([]), abs=1e-9)


def test_a_clinic_cannot_claim_more_rows_for_calibration_than_it_trained_with():
    registered, meta = Registry(), {"communication_id": f"run-{'a' * 16}-2"}
    registered["mean"].aggregate([{"client_id": i, "n_samples": 100, "vector": [1]} for i in range(2)], 2, meta)
    reply = registered["calibration"].aggregate([payload(0, *rows(0, 100)), payload(1, *rows(1, 9900))], 2, meta)
    assert column(reply, "weight") == [0.5, 0.5]


def test_our_exact_figures_match_scikit_learn_with_ties():
    scores, labels = rows(0)
    probabilities = expit(scores).round(2)
    ours, flagged = evaluate(probabilities, labels, 0.4), probabilities >= 0.4
    oracles = {
        "auroc": metrics.roc_auc_score,
        "auprc": metrics.average_precision_score,
        "brier": metrics.brier_score_loss,
        "log_loss": metrics.log_loss,
    }
    for name, oracle in oracles.items():
        assert ours[name] == pytest.approx(oracle(labels, probabilities), abs=1e-12)
    for name in ("recall", "precision", "f1", "accuracy"):
        assert ours[name] == pytest.approx(getattr(metrics, f"{name}_score")(labels, flagged))


def test_federated_figures_equal_those_of_the_pooled_rows(clinics, model):
    parts = list(clinics.readable.values())
    reply = aggregate("metrics", [metrics_payload(model.probabilities(part), part, 0.15) for part in parts])
    everyone = type(parts[0]).joined(parts)
    for figures, chosen in (
        (reply["overall"], slice(None)),
        (reply["groups"]["sex: male"], everyone.groups()["sex: male"]),
    ):
        labels, probabilities = everyone.labels[chosen], model.probabilities(everyone)[chosen]
        assert figures["auroc"] == pytest.approx(metrics.roc_auc_score(labels, probabilities), abs=1e-3)
        assert figures["auprc"] == pytest.approx(metrics.average_precision_score(labels, probabilities), abs=3e-3)
        assert figures["brier"] == pytest.approx(metrics.brier_score_loss(labels, probabilities), abs=1e-4)
        assert figures["recall"] == pytest.approx(metrics.recall_score(labels, probabilities >= 0.15), abs=1e-4)
        exact = metrics.confusion_matrix(labels, probabilities >= 0.15).ravel()
        for name, count in zip(("tn", "fp", "fn", "tp"), exact, strict=True):
            assert figures["confusion"][name] == (
                0 if count < 100 else -(-count // (step := 10 if count < 1000 else 100)) * step
            )
        assert np.mean([band["observed"] for band in figures["calibration"]]) == pytest.approx(labels.mean(), abs=0.01)
    sizes = {name: everyone.groups()[name].sum() for name in reply["groups"]}
    small = [reply["groups"][name] for name, size in sizes.items() if size < 100]
    assert small == [{"suppressed": True}] * len(small) != []


def test_a_clinic_holds_back_its_smallest_groups_and_the_server_suppresses_small_ones(clinics, model):
    part = clinics.test.take(slice(90))
    sent = metrics_payload(model.probabilities(part), part, 0.15)
    assert (
        set(sent["groups"]) - {"all"}
        == {name for name, rows in part.groups().items() if rows.sum() >= 10}
        < set(part.groups())
    )
    assert aggregate("metrics", [sent])["overall"] == {"suppressed": True}


def test_clipping_everyone_weighs_nobody_down():
    registered, meta = Registry(), {"communication_id": f"run-{'a' * 16}-2"}
    updates = [{"client_id": i, "vector": [9], "options": {"max_norm": 0.1}} for i in range(2)]
    registered["clipped_mean"].aggregate(updates, 2, meta)
    reply = registered["calibration"].aggregate([payload(i, *rows(i)) for i in range(2)], 2, meta)
    assert column(reply, "weight") == [0.5, 0.5]


def test_a_clinic_that_a_weighting_weighed_down_has_no_say_in_calibration():
    registered, meta = Registry(), {"communication_id": f"run-{'a' * 16}-2"}
    signals = [0.6, 0.58, 0.62, 0.6, 0.61, 0.3]
    updates = [{"client_id": i, "n_samples": 9, "vector": [1], "oui": oui} for i, oui in enumerate(signals)]
    assert column(registered["fedoui"].aggregate(updates, 6, meta), "weight")[5] > 0
    reply = registered["calibration"].aggregate([payload(i, *rows(i)) for i in range(6)], 6, meta)
    assert column(reply, "weight")[5] == 0


def test_a_clinic_that_is_capped_for_its_size_still_counts_in_calibration():
    registered, meta = Registry(), {"communication_id": f"run-{'a' * 16}-2"}
    fields = {"vector": [1], "options": {"max_weight": 0.4}}
    registered["mean"].aggregate([fields | {"client_id": i, "n_samples": n} for i, n in enumerate([98, 1, 1])], 3, meta)
    reply = registered["calibration"].aggregate([payload(i, *rows(i)) for i in range(3)], 3, meta)
    assert column(reply, "weight") == [0.4, 0.3, 0.3]
