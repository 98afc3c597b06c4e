"""The release's payloads get the release's replies, from every aggregator."""

import pytest
from release_support import PROSE, STORED, assert_holds, read_json, registered, replies_of

import aggregators

CASES = read_json(STORED / "rounds.json.gz")
OPTIONS = read_json(STORED / "options.json")
NAMES = list(OPTIONS["aggregators"])
MODEL_FIELDS = ("coef", "state_dict", "delta", "gradient", "control")


def title(case):
    return "-".join([case["name"], case["kind"], *case["options"]]).replace(" ", "_")


def first_case(name):
    return next(case for case in CASES if case["name"] == name)


def assert_same_report(found, stored, tolerance):
    clients = [
        {key: line[key] for key in ("client_id", "accepted", "weight")} | {"reason": line["reason"] and PROSE}
        for line in stored["clients"]
    ]
    expected = {"clients": clients, "options": stored["options"], "weighting": PROSE, "device": PROSE}
    assert_holds(found, expected, tolerance, "report")
    assert isinstance(found["notes"], list)
    assert "fallback" in found or "fallback" not in stored
    for line, stored_line in zip(found["clients"], stored["clients"], strict=True):
        assert line.keys() >= stored_line.keys()
        assert line.get("signals", {}).keys() >= stored_line.get("signals", {}).keys()


def assert_same_replies(replies, case, way):
    # float32 tensors and an iteration that stops at a tolerance both leave the last digits open.
    loose = case["kind"].startswith("state_dict") or case["name"] == "geometric_median"
    tolerance = 1e-6 if loose else 1e-9
    for number, (reply, stored) in enumerate(zip(replies, case[way], strict=True), 1):
        expected = {key: value for key, value in stored.items() if key != "report"}
        if case["name"] == "handshake":  # the run's token has no meaning of its own
            expected["run"] = PROSE
        if case["name"] == "forest_union":  # nor has the order of the trees
            reply["forest"].sort(key=tree_order)
            expected["forest"] = sorted(expected["forest"], key=tree_order)
        assert_holds(reply, expected, tolerance, f"round {number}")
        for field in MODEL_FIELDS:  # a reply may gain fields, but a model may not gain tensors
            if isinstance(stored.get(field), dict):
                assert reply[field].keys() == stored[field].keys()
        assert_same_report(reply["report"], stored["report"], tolerance)


def tree_order(member):
    return aggregators.unpack(member["tree"]["threshold"]).tolist()


def test_all_28_names_are_listed_and_registered():
    assert len(NAMES) == 28
    assert {case["name"] for case in CASES} == set(NAMES)
    assert set(aggregators.names()) >= set(NAMES)
    assert registered().keys() >= set(NAMES)


@pytest.mark.parametrize("case", CASES, ids=title)
def test_replies_when_called_directly(case):
    aggregator = aggregators.create(case["name"], **case["options"])
    assert_same_replies(replies_of(aggregator, case["name"], case["rounds"]), case, "direct")


@pytest.mark.parametrize("case", CASES, ids=title)
def test_replies_under_register_all_with_options_sent_by_the_clients(case):
    sent = {"options": case["options"]} if case["options"] else {}
    rounds = [[payload | sent for payload in payloads] for payloads in case["rounds"]]
    assert_same_replies(replies_of(registered()[case["name"]], case["name"], rounds), case, "broadcast")


@pytest.mark.parametrize("name", NAMES)
def test_every_option_and_limit_is_taken_at_its_default(name):
    aggregator = aggregators.create(name, device="cpu", **OPTIONS["aggregators"][name], **OPTIONS["limits"])
    case = first_case(name)
    assert_same_replies(replies_of(aggregator, name, case["rounds"]), case, "direct")


@pytest.mark.parametrize("name", NAMES)
def test_round_1_starts_a_new_run(name):
    aggregator, case = aggregators.create(name), first_case(name)
    replies_of(aggregator, name, case["rounds"])
    assert_same_replies(replies_of(aggregator, name, case["rounds"]), case, "direct")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("DenseAggregator", "mean"),
        ("LinearCoefficientAggregator", "linear"),
        ("LinearSVMAggregator", "linear_svm"),
        ("StateDictFedAvgAggregator", "fedavg"),
        ("FedAdamDeltaAggregator", "fedadam"),
        ("MedianVectorAggregator", "median"),
        ("TrimmedMeanVectorAggregator", "trimmed_mean"),
        ("ForestUnionAggregator", "forest_union"),
        ("BoostingSplitAggregator", "boosting_split"),
        ("FedOUIAggregator", "fedoui"),
        ("CrowdAggregator", "crowd"),
        ("FedCRFAggregator", "fedcrf"),
    ],
)
def test_a_class_replies_as_its_name_does(kind, name):
    for case in CASES:
        if case["name"] == name:
            aggregator = getattr(aggregators, kind)(**case["options"])
            assert_same_replies(replies_of(aggregator, name, case["rounds"]), case, "direct")


@pytest.mark.parametrize(
    ("name", "argument", "part"),
    [
        ("mean", "rule", "Mean"),
        ("median", "rule", "Median"),
        ("trimmed_mean", "rule", "TrimmedMean"),
        ("geometric_median", "rule", "GeometricMedian"),
        ("krum", "rule", "Krum"),
        ("multi_krum", "rule", "MultiKrum"),
        ("clipped_mean", "rule", "ClippedMean"),
        ("fedoui", "weighting", "FedOUI"),
        ("crowd", "weighting", "Crowd"),
        ("fedadam", "optimizer", "Adam"),
        ("fedyogi", "optimizer", "Yogi"),
        ("fedadagrad", "optimizer", "Adagrad"),
    ],
)
def test_a_part_replies_as_its_name_does(name, argument, part):
    for case in CASES:
        if case["name"] == name and not case["options"].keys() & {"rule", "max_weight"}:
            aggregator = aggregators.DenseAggregator(**{argument: getattr(aggregators, part)(**case["options"])})
            replies = replies_of(aggregator, name, case["rounds"])
            assert_same_replies([reply | {"aggregator": name} for reply in replies], case, "direct")
