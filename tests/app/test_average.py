"""`session.average`, against the arithmetic done by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from aggregators import DenseAggregator
from clients import InputError, RunError
from us130_app import run_local

ROWS = {"north": 10, "east": 30, "south": 60}
MEAN_ROWS = (10**2 + 30**2 + 60**2) / 100


class Net(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.layer, self.norm = nn.Linear(width, 2), nn.BatchNorm1d(2)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("seen", torch.zeros(1))


def shifted(net, by, afresh=False):
    for tensor in (*net.parameters(), net.seen):
        tensor.data.fill_(by) if afresh else tensor.data.add_(by)
    return net


def values(net):
    return torch.cat([one.flatten() for one in net.parameters()]).tolist()


@pytest.mark.parametrize(
    ("aggregator", "secure", "expected"),
    [("fedavg", False, MEAN_ROWS), ("fedavg", True, MEAN_ROWS), ("median", False, 30)],
)
def test_the_module_becomes_the_average_in_place_and_on_its_device(aggregator, secure, expected, device):
    def train(session, rows):
        net = shifted(Net(), rows, afresh=True).to(device)
        weight = net.layer.weight
        net.norm.running_var.fill_(rows)
        reply = session.average(net, np.int64(rows), aggregator)
        assert (net.layer.weight is weight, weight.device.type, net.mask.tolist()) == (True, device, [0, -np.inf])
        assert (reply.accepted, reply["report"]["device"]) == (True, "cpu" if secure else device)
        return values(net) + net.norm.running_var.tolist()

    assert run_local(train, ROWS, secure=secure) == dict.fromkeys(ROWS, pytest.approx([expected] * 12))


@pytest.mark.parametrize(("rule", "step"), [("mean", MEAN_ROWS), ("median", 30)])
def test_a_server_optimizer_steps_the_parameters_and_averages_the_buffers(rule, step, device):
    def train(session, rows):
        net, course = shifted(Net(), 0, afresh=True).to(device), []
        for _ in range(3):
            session.average(shifted(net, rows), rows, "fedavgm", options={"lr": 0.5, "momentum": 0.5, "rule": rule})
            course.append([values(net)[0], net.seen.item()])
        return course

    # The first round only makes a common start. Then the velocity is 1 step, and then 1.5.
    expected = step * np.array([[1, 1], [1.5, 2], [2.25, 3]])
    for course in run_local(train, ROWS).values():
        np.testing.assert_allclose(course, expected, rtol=1e-6)


@pytest.mark.cuda
def test_run_local_can_keep_aggregation_off_the_gpu():
    def train(session, rows):
        return session.average(Net().to("cuda"), rows)["report"]["device"]

    assert run_local(train, ROWS, device="cpu") == dict.fromkeys(ROWS, "cpu")
    with pytest.raises(InputError, match="device: must be"):
        run_local(train, ROWS, device="gpu")


def test_a_clinic_that_has_diverged_is_set_aside_and_healed():
    def train(session, rows):
        net = shifted(Net(), torch.nan if rows == 60 else rows, afresh=True)
        return session.average(net, rows).accepted, values(net)

    assert run_local(train, ROWS) == {name: (rows < 60, [25.0] * 10) for name, rows in ROWS.items()}


def test_a_teams_rule_gets_further_fields():
    best = DenseAggregator(rule=lambda updates, _, context: updates[context.signals["loss"].argmin()], signals=["loss"])

    def train(session, rows):
        session.average(net := shifted(Net(), rows, afresh=True), rows, "best", loss=1 / rows)
        return values(net)

    assert run_local(train, ROWS, {"best": best})["north"] == [60.0] * 10


def test_a_clinic_with_another_network_loads_none_of_the_majoritys():
    def train(session, rows):
        net = Net()
        if rows == 30:
            net.extra = nn.Linear(1, 1)
        return session.average(net, rows).accepted

    with pytest.warns(UserWarning, match="east dropped out.*use one network everywhere"):
        assert run_local(train, ROWS) == {"north": True, "south": True}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda session: session.average(Net().state_dict(), 5), "takes a torch module"),
        (lambda session: session.average(Net(), 5, "forest_union"), "forest_union needs more than a network"),
        (lambda session: session.average(Net(), 5, "scaffold"), "scaffold needs more than a network"),
        (lambda session: session.average(Net(), 5, options=3), "options: give a dict"),
        (lambda session: session.average(Net(), 5, "qfedavg"), r"needs loss too; write .*'qfedavg', loss=\.\.\."),
        (lambda session: session.average(Net(), 5, "median", options={"trimm": 1}), "option trimm"),
        (lambda session: [session.average(Net(width), 5, "fedadam") for width in (2, 3)], "fedadam keeps one model"),
        (lambda session: session.average(Net(), 0), "n_samples"),
    ],
)
def test_a_mistake_is_named_with_its_fix(call, said):
    with pytest.raises(RunError, match=said):
        run_local(lambda session, _: call(session), [1, 2])
