"""A report's words on privacy, against what its run really sent."""

import pytest

from us130_app.report.privacy import sentences

TASK = {"row": "stay", "groups": ["sex", "age"]}
SUMMED = {"session": "a" * 64, "colluders": 1, "groups": None, "smallest_sum": 3, "left": []}
BUDGET = {"epsilon": 1.0, "delta": 1e-6, "unit": "patient"}
COORDINATOR, OTHERS = "What could the coordinator learn?", "What could the other clinics learn?"


def said(simulated=False, releases=("calibration",), summed=SUMMED, task=TASK, **changes):
    lines = [{"name": name, "share": 0.1, "patients": "training"} for name in releases]
    privacy = {"secure": bool(summed), "secure_sum": summed, "epsilon": None, "payloads": "dense", "cost": None}
    run = {"privacy": privacy | {"releases": lines} | changes, "data": {"partition": "iid"} if simulated else {}}
    return sentences(run, task)


@pytest.mark.parametrize("summed", [SUMMED, None])
def test_boosting_is_not_said_to_hide_the_total(summed):
    assert "gives it exactly" in said(summed=summed, payloads="histograms")[OTHERS]
    assert "exactly" not in said(summed=summed)[OTHERS]


def test_the_evaluation_is_described_if_there_was_one():
    assert "held-out" not in said()[COORDINATOR]
    secure, plain = (said(releases=["metrics"], summed=summed) for summed in (SUMMED, None))
    assert "only four totals" in secure[COORDINATOR]
    assert "can list each stay's groups, risk and outcome" in plain[COORDINATOR]
    assert all("figures across all clinics" in words[OTHERS] for words in (secure, plain))
    assert "group" not in said(releases=["metrics"], task=TASK | {"groups": []})[COORDINATOR]


@pytest.mark.parametrize("budget", [{}, BUDGET])
def test_the_platform_may_be_the_coordinator_and_clinics_are_not_mistaken_for_patients(budget):
    assert "or the platform itself" in said(**budget)[COORDINATOR]
    assert "platform" not in said(simulated=True, **budget)[COORDINATOR]
    assert "who took part" not in " ".join(said(**budget).values()).lower()


def test_the_guarantee_itself_gives_the_epsilon_of_shared_patients():
    shared = {"patients": 12, "most_clinics": 5, "epsilon": 5.84}
    assert "epsilon is up to 5.84" in said(shared_patients=shared, **BUDGET)["What is guaranteed?"]


@pytest.mark.parametrize(("colluders", "words"), [(1, "no clinic helps"), (2, "1 clinic helps"), (3, "2 clinics help")])
def test_the_coordinator_is_not_counted_among_its_own_helpers(colluders, words):
    assert words in said(summed=SUMMED | {"colluders": colluders}, **BUDGET)[COORDINATOR]
