"""What the release's clinics sent gets the release's replies, in the clear and under masks."""

import json
from collections import defaultdict

import numpy as np
import pytest
from fd30137_support import STORED, Prevalence, with_words, words_of
from release_support import FLNetMessageMetaDTO, assert_holds, read_json, registered, replies_of

import aggregators

PLAIN = read_json(STORED / "plain.json.gz")
SECURE = read_json(STORED / "secure.json.gz")


def assert_same_reply(reply, stored, tolerance):
    """Of the report, only who counted and for how much: its sentences may change."""
    clients = [{key: line[key] for key in ("client_id", "accepted", "weight")} for line in stored["report"]["clients"]]
    assert_holds(reply, stored | {"report": {"clients": clients}}, tolerance, f"round {stored['round']}")


def test_the_new_names_are_listed():
    assert set(aggregators.names()) >= {"bulyan", "centered_clipping", "fedavgm", "qfedavg", "sum"}


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: "-".join([case["name"], *case["options"]]))
def test_plain_payloads_get_the_stored_replies(case):
    name, options = case["name"], case["options"]
    direct = replies_of(aggregators.create(name, **options), name, case["rounds"])
    asking = [[payload | {"options": options} for payload in payloads] for payloads in case["rounds"]]
    broadcast = replies_of(registered()[name], name, asking)
    for one, other, stored in zip(direct, broadcast, case["replies"], strict=True):
        assert_same_reply(one, stored, 1e-6)
        assert_holds(other, {key: value for key, value in stored.items() if key != "report"}, 1e-6)


def with_new_masks(exchange):
    """For the long payloads, which are stored without theirs. Each clinic shares one with the next in its sum."""
    by_id = {payload["client_id"]: payload for payload in exchange["payloads"]}
    random, masks = np.random.default_rng(0), defaultdict(int)
    for group in exchange["reply"]["report"]["summed"].values():
        for one, other in zip(group, np.roll(group, 1), strict=True):
            mask = random.integers(2**64, size=len(words_of(by_id[one])), dtype=np.uint64)
            masks[one], masks[other] = masks[one] + mask, masks[other] - mask
    return [with_words(payload, words_of(payload) + masks[name]) for name, payload in by_id.items()]


@pytest.mark.parametrize("run", SECURE)
def test_a_recorded_secure_run_gets_the_stored_replies(run):
    engine = registered({"own": Prevalence()})
    token = stored_token = SECURE[run][0]["reply"]["run"]
    for exchange in SECURE[run]:
        # A clinic puts into its communication ids whichever token the handshake gave it.
        exchange_id = exchange["meta"]["communicationId"].replace(stored_token, token)
        meta = FLNetMessageMetaDTO(**exchange["meta"] | {"communicationId": exchange_id})
        payloads = with_new_masks(exchange) if exchange["needs_masks"] else exchange["payloads"]
        reply = engine[exchange["name"]].aggregate(payloads, len(payloads), meta)
        assert reply["status"] == exchange["reply"]["status"], reply.get("error")
        stored = exchange["reply"] | {"communication_id": exchange_id}
        if "run" in stored:
            token = stored["run"] = reply["run"]
        assert_same_reply(json.loads(json.dumps(reply)), stored, 1e-7)
