"""Among many clinics, replies travel in a brief form. A program must not be able to tell."""

import json

import numpy as np
import pytest
from helpers import through_the_wire

from aggregators import pack
from aggregators.coordinator.coordinator import Coordinator
from aggregators.errors import PayloadError
from aggregators.payloads import brief
from clients.run.exchange import Exchange
from us130_app import run_local

CLINICS = {f"clinic_{number:02}": number for number in range(brief.FEWEST_CLINICS)}


def work(session, number):
    vector = np.array([-1e13 if number == 3 else number, 1e13 if number == 5 else 1])
    payload = {"n_samples": 10 + number**2, "vector": vector} | ({"stray": 1} if number == 7 else {})
    replies = [session.send(name, payload) for name in ("mean", "krum")]
    for reply in replies:
        del reply["communication_id"]
        reply["report"]["clients"].sort(key=lambda line: line["client_id"])
    return [(reply | {"vector": reply["vector"].tolist()}, vars(reply)) for reply in replies]


@pytest.fixture
def broadcasts(monkeypatch):
    sent, aggregate = [], Coordinator.aggregate

    def noting(*arguments):
        sent.append(aggregate(*arguments))
        return sent[-1]

    monkeypatch.setattr(Coordinator, "aggregate", noting)
    return sent


def test_clinics_read_the_same_replies_as_beside_one_that_knows_no_brief_form(broadcasts, monkeypatch):
    shortened = run_local(work, CLINICS)
    assert [brief.BRIEF in reply for reply in broadcasts[:3]] == [True, True, True]
    assert broadcasts[1]["communication_id"].endswith("routed")
    assert "clinic_00" not in json.dumps(broadcasts[1])
    broadcasts.clear()
    greeting = Exchange._greeting

    def as_released(self):
        return {k: v for k, v in greeting(self).items() if k != "reads_brief" or self.client_id != "clinic_09"}

    monkeypatch.setattr(Exchange, "_greeting", as_released)
    assert run_local(work, CLINICS) == shortened
    assert not any(brief.BRIEF in reply for reply in broadcasts)
    own = {name: replies[0][1] for name, replies in shortened.items()}
    assert [name for name in own if not own[name]["accepted"]] == ["clinic_03", "clinic_05"]
    assert "max_magnitude" in own["clinic_05"]["rejection"]
    assert own["clinic_15"]["weight"] == round(235 / (1400 - 19 - 35), 2)
    assert [name for name in own if own[name]["notes"]] == ["clinic_07"]


def test_a_secure_sum_goes_on_in_brief_replies_after_a_clinic_has_left(broadcasts):
    def total(session, number):
        assert number != 4
        reply = session.send("sum", {"sums": {"x": number}})
        return reply["sums"]["x"] + session.send("sum", {"sums": {"x": 1}})["sums"]["x"], len(
            reply["receipt"]["weights"]
        )

    with pytest.warns(UserWarning, match="clinic_04 dropped out"):
        assert set(run_local(total, CLINICS, secure=True).values()) == {(116 + 15, 15)}
    assert [brief.BRIEF in reply for reply in broadcasts[:4]] == [True, False, True, True]


def reply_to(names, **fields):
    lines = [{"client_id": name, "accepted": True, "weight": 0.0, "reason": None} for name in names]
    return {"report": {"clients": lines}, "receipt": {"weights": dict.fromkeys(names, 0.0)}} | fields


def test_a_further_clinic_adds_two_bytes_to_a_reply():
    names = [f"{number:036}" for number in range(390)]
    few, many = (len(json.dumps(brief.shortened(reply_to(names[:n]), names[:n]))) for n in (130, 390))
    assert many - few == 2 * 260


def test_tensors_stay_out_of_the_text():
    reply = reply_to("ab", plain=np.float32([1, 2]), nested={"w": [pack(np.ones(2))]}, coef={"x": 0.1})
    sent = brief.shortened(reply, "ab")
    assert set(sent) == {"plain", "nested", brief.BRIEF}
    found = brief.restored(through_the_wire(sent), "ab")
    assert found.pop("plain").dtype == reply.pop("plain").dtype
    assert found == reply


@pytest.mark.parametrize("names", ["aab", "abz", ["a", 1]])
def test_a_reply_about_unlisted_or_repeated_clinics_stays_whole(names):
    assert brief.shortened(reply_to(names), "ab") == reply_to(names)


@pytest.mark.parametrize(
    "text", [None, "{", "[]", "[{},[],[0,0]]", '[{"report":{},"receipt":{}},[{}],[0]]', "[" * 2000]
)
def test_a_malformed_brief_reply_is_refused(text):
    with pytest.raises(PayloadError, match="brief reply: is malformed"):
        brief.restored({brief.BRIEF: text}, "ab")
