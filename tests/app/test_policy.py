"""A tool's policy.toml, and its record. What left is judged from what the SDK was handed."""

import hashlib
import io
import json
import shutil
import tomllib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from platform_run import participant, runner_for
from pydantic import TypeAdapter
from stand_in import running_platform

import us130_app
from clients import Category, InputError, Number, RunError, Task
from clients.learners.linear.averaged import LogisticLearner
from clients.privacy.policy import Policy
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.config import ToolInput
from us130_app.tool.policy_file import policy_text, tools_policy
from us130_app.tool.serving import register_tool_aggregators

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings
from pyfedappwrap.engine.federated import FLNetSerializer
from pyfedappwrap.engine.service.controller.client import FLNetCommunicatorClient
from pyfedappwrap.engine.tests.federated.controller import FLNetInMemoryController
from pyfedappwrap.engine.tests.federated.coordinator_bridge import CoordinatorTrainingBridge

TASK = Task([Number("age", centre=55, unit=10), Category("ward", ["north", "south", "burns"])], "died")
PATIENTS = {"a": 150, "b": 220, "c": 120, "d": 90}
#: All that a greeting or an abstention may hold, if nothing in it is to depend on a row.
HARMLESS = {
    "client_id",
    "round",
    "exchanges",
    "nonce",
    "coordinator",
    "plan",
    "abstain",
    "public_key",
    "synthetic",
    "reads_brief",
}


@pytest.fixture(scope="module")
def wards(tmp_path_factory):
    """A file for each clinic. Only clinic b has patients in the ward burns, and only two."""
    folder = tmp_path_factory.mktemp("wards")
    for seed, (name, rows) in enumerate(PATIENTS.items()):
        table = TASK.made_up(rows, seed).assign(row_id=[f"case-{name}{row}" for row in range(rows)])
        table["ward"] = table["ward"].replace("burns", "north")
        table.loc[: 1 if name == "b" else -1, "ward"] = "burns"
        table.to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in PATIENTS}


@pytest.fixture(scope="module")
def train(tool, wards, tmp_path_factory):
    """Trains under a policy. Gives each clinic's ending, outputs and payloads, and all that the platform was told."""

    def run(policy, hyperparameters, clinics="abc", unguarded=""):
        folder, sent, told = tmp_path_factory.mktemp("run"), {name: [] for name in clinics}, []

        def listening(method, sender):
            def listen(self, data, *more, **address):
                sent[getattr(self, sender)].append(json.dumps(FLNetSerializer().serialize(data)))
                return method(self, data, *more, **address)

            return listen

        def spy(patch, kind, name, sender):
            patch.setattr(kind, name, listening(getattr(kind, name), sender))

        for name in ("app.yml", "README.md"):
            shutil.copyfile(tool / name, folder / name)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(system_settings, "model_dir", str(folder / "model"))
            patch.setattr("us130_app.tool.outputs.render", lambda *arguments, **more: "<html>")
            patch.setattr(ReadmissionTool, "_local_baseline", lambda *arguments: None)
            spy(patch, FLNetCommunicatorClient, "send_data_to_aggregator", "client_id")
            spy(patch, CoordinatorTrainingBridge, "aggregate", "coordinator_client_id")
            apps = {name: ReadmissionTool(task=TASK) for name in unguarded}
            Path("policy.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in policy.items()))
            apps = {name: apps.get(name) or ReadmissionTool(task=TASK) for name in clinics}
            members = [
                participant(name, folder, wards[name], {"federated_rounds": 10} | hyperparameters) for name in apps
            ]
            runner = runner_for(members, ws_client=SimpleNamespace(send=lambda event: told.append(event.message)))
            register_tool_aggregators(runner, {}, task=TASK)
            results = runner.run(apps)
        outputs = {name: {file.name: file.read_text() for file in folder.glob(f"{name}/output/*")} for name in apps}
        return SimpleNamespace(folder=folder, results=results, outputs=outputs, sent=sent, told=told, apps=apps)

    return run


def of_rows(texts):
    return [payload for payload in map(json.loads, texts) if payload.keys() - HARMLESS]


def metrics_of(run, clinic):
    return [told for told in run.told if getattr(told, "metric", None) and told.worker_id == clinic]


def ending(run, clinic):
    """Why a clinic gave no results, or None."""
    notice = run.outputs[clinic].get("predictions.csv", "")
    return run.results[clinic].error or (notice if "NO RESULTS" in notice else None)


def some_of(**choices):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in choices.items()})


POLICIES = some_of(
    secure=[True, False],
    max_epsilon=[2.0],
    max_delta=[1e-8, 1e-5],
    min_clinics=[3, 4],
    min_patients=[100, 500],
    min_cell=[5],
    models=[["logistic"], ["mlp", "logistic"]],
    upload_rows=[False, True],
)
HYPERPARAMETERS = some_of(
    secure=["true", None, "false"],
    epsilon=[1, None, 0, "3"],
    model=["logistic", None, "svm"],
    aggregator_options=["min_cell=8", "min_cell=2"],
)


def breached_keys(policy, asked, clinics):
    """By the table in docs/policy.md, and without our code."""
    asked = {name: value for name, value in asked.items() if value is not None}
    epsilon = float(asked.get("epsilon", policy.get("max_epsilon", 0)))
    breaches = {
        "secure": policy.get("secure") and asked.get("secure") == "false",
        "max_epsilon": "max_epsilon" in policy and not 0 < epsilon <= policy["max_epsilon"],
        "max_delta": "max_delta" in policy and not epsilon,
        "min_clinics": sum(PATIENTS[name] >= policy.get("min_patients", 0) for name in clinics)
        < policy.get("min_clinics", 0),
        "min_patients": all(PATIENTS[name] < policy.get("min_patients", 0) for name in clinics),
        "min_cell": int(asked.get("aggregator_options", "=99").partition("=")[2]) < policy.get("min_cell", 0),
        "models": "models" in policy and asked.get("model", "logistic") not in policy["models"],
    }
    return {key for key, is_breached in breaches.items() if is_breached}, epsilon


@settings(max_examples=15)
@given(POLICIES, HYPERPARAMETERS, st.sampled_from(["abc", "abcd"]))
@example({"secure": True, "max_epsilon": 2.0, "max_delta": 1e-8, "min_patients": 100}, {}, "abcd")
@example({"secure": True, "min_clinics": 4, "min_patients": 100}, {}, "abcd")
@example({"min_clinics": 4, "min_patients": 100}, {}, "abcd")
@example({"min_cell": 5, "upload_rows": False}, {}, "abc")
@example({"max_epsilon": 2.0, "max_delta": 1e-8}, {"epsilon": 0}, "abc")
def test_a_run_meets_the_whole_policy_or_ends_with_the_breached_key(train, policy, asked, clinics):
    breached, epsilon = breached_keys(policy, asked, clinics)
    if epsilon and asked.get("model") == "svm" and not breached:  # no policy is needed to refuse that
        return
    run = train(policy, asked, clinics)
    for clinic in clinics:
        payloads, is_small = of_rows(run.sent[clinic]), PATIENTS[clinic] < policy.get("min_patients", 0)
        if breached or is_small:
            assert any(f"{key} = " in ending(run, clinic) for key in breached | {"min_patients"})
            # Without secure, the greeting has the row count, and only its reply shows that another clinic stays out.
            greeted = breached == {"min_clinics"} and len(clinics) >= policy["min_clinics"] and not policy.get("secure")
            assert payloads == [] or (
                greeted and [payload.keys() - HARMLESS for payload in payloads] == [{"n_samples"}]
            )
            assert metrics_of(run, clinic) == []
            assert "case-" not in "".join(run.outputs[clinic].values())
            continue
        assert ending(run, clinic) is None
        terms, last = json.loads(run.sent[clinic][0])["plan"], run.results["a"].result
        assert terms["model"] in policy.get("models", [terms["model"]])
        assert not policy.get("secure") or all("masked_words" in payload for payload in payloads)
        assert len(payloads) > 3
        for key in ("epsilon", "delta"):
            assert f"max_{key}" not in policy or float(terms[key]) <= policy[f"max_{key}"]
        assert epsilon or int(terms.get("min_cell", 0)) >= policy.get("min_cell", 0)
        assert epsilon or not policy.get("min_cell") or run.apps[clinic].model.merges.levels["ward"].keys() == {"burns"}
        assert sum(len(of_rows(texts)) > 3 for texts in run.sent.values()) >= policy.get("min_clinics", 0)
        stored = "".join([*run.outputs[clinic].values(), str(last), *map(str, run.told)])
        assert policy.get("upload_rows", True) or "case-" not in stored


def test_a_majority_without_the_policy_cannot_lower_it(train):
    run = train({"secure": True}, {}, "abcd", unguarded="abc")
    assert "secure is on here and off there" in ending(run, "d")
    assert (of_rows(run.sent["d"]), ending(run, "b")) == ([], None)
    assert "case-b" in run.outputs["b"]["predictions.csv"]  # a tool without the file is as it was


@pytest.mark.parametrize("secure", [True, False])
def test_a_departure_that_leaves_too_few_clinics_ends_the_run(secure, train, monkeypatch):
    payload, calls = LogisticLearner.payload, Counter()

    def leaving(learner):
        calls[learner.job.client_id] += 1
        if learner.job.client_id == "d" and calls["d"] == 3:
            raise OSError
        return payload(learner)

    monkeypatch.setattr(LogisticLearner, "payload", leaving)
    run = train({"secure": secure, "min_clinics": 4}, {}, "abcd")
    for clinic in "abc":
        assert "min_clinics = 4, but a sum would cover only 3" in ending(run, clinic)
        # The third round's payload was on its way. Under secure, it is masked for four and cannot be added up.
        assert len(of_rows(run.sent[clinic])) == len(of_rows(run.sent["d"])) + 1


def lines_of(record, *kinds):
    table = pd.read_csv(io.StringIO(record))
    return table[table["kind"].isin(kinds)]


def sizes_and_hashes(contents):
    raw = [content if isinstance(content, bytes) else content.encode() for content in contents]
    return [[len(content), hashlib.sha256(content).hexdigest()] for content in raw]


@pytest.mark.parametrize(
    ("asked", "form"),
    [
        ({}, "in the clear"),
        ({"secure": True, "aggregator_options": "min_cell=5"}, "masked"),
        ({"epsilon": 1}, "noised"),
        ({"epsilon": 1, "secure": True}, "noised and masked"),
        ({"aggregator": "krum"}, "in the clear"),  # it fails for too few clinics, so a message stops the run
    ],
)
def test_the_record_holds_all_that_the_sdk_was_handed(asked, form, train):
    run = train({}, asked)
    for clinic, texts in run.sent.items():
        record = run.outputs[clinic]["record.csv"]
        payloads = lines_of(record, "payload")
        assert payloads[["bytes", "sha256"]].to_numpy().tolist() == sizes_and_hashes(texts)
        assert lines_of(record, "metric")["sha256"].tolist() == [
            digest for _, digest in sizes_and_hashes(told.value for told in metrics_of(run, clinic))
        ]
        logged = [told for told in run.told if getattr(told, "severity", "") in ("ERROR", "WARNING", "WARN")]
        own = [told.message for told in logged if told.worker_id == clinic] + [run.results[clinic].error]
        assert len(lines_of(record, "message")) == len(list(filter(None, own)))
        if run.results[clinic].error:
            assert payloads["what"].tolist() == ["greeting", "krum", "abstention"]
            continue
        files = sorted(set(run.outputs[clinic]) - {"record.csv", "aggregated.csv"})
        contents = [(run.folder / clinic / "output" / name).read_bytes() for name in files]
        contents.append((run.folder / "model/model.json").read_bytes())
        assert lines_of(record, "file", "model")[["bytes", "sha256"]].to_numpy().tolist() == sizes_and_hashes(contents)
        summed = payloads[~payloads["what"].isin(["greeting", "abstention"])]
        assert (set(summed["form"]), set(summed["clinics"])) == ({form}, {3})
        assert len(summed) == len(of_rows(texts[1:]))
        assert summed["budget_share"].sum() == pytest.approx(2 if "epsilon" in asked else 0)
        assert len(lines_of(record, "reply")) == (len(texts) if clinic == "a" else 0)
        if clinic != "a":
            report = run.results[clinic].result.report
            assert lines_of(record, "output")[["bytes", "sha256"]].to_numpy().tolist() == sizes_and_hashes([report])
            assert f"{len(texts)} payloads" in report
            assert f"{len(summed)} {form}," in report


def test_a_prediction_keeps_to_the_policy(train, wards, monkeypatch, tmp_path, no_plots):
    folder = train({}, {"federated_rounds": 4}).folder
    monkeypatch.chdir(folder)
    monkeypatch.setattr(system_settings, "model_dir", str(folder / "model"))
    monkeypatch.setattr(system_settings, "output_dir", str(tmp_path))

    def predict(policy, **asked):
        Path("policy.toml").write_text(policy)
        tool = ReadmissionTool(task=TASK)
        tool.config = TypeAdapter(tool.c_type).validate_python(asked)
        report = tool.run_prediction(ToolInput(data=wards["b"])).report
        return report, "".join(file.read_text() for file in tmp_path.iterdir())

    report, stored = predict("secure = true")
    assert ("which secure does not protect" in report, "case-b" in stored) == (True, True)
    report, stored = predict("upload_rows = false")
    assert ("upload_rows = false" in report, "case-b" in stored) == (True, False)
    with pytest.raises(InputError, match="secure = true"):
        predict("secure = true", secure="false")
    with pytest.raises(InputError, match=r"models = \[mlp\], but this run's is logistic"):
        predict('models = ["mlp"]')


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("policy.toml", b"secur = true", "no key 'secur'; write secure"),
        ("policy.toml", b"[policy]\nsecure = true", r"no key 'policy'.*under no \[heading\]"),
        ("policy.toml", b'secure = "false"', "secure must be true or false"),
        ("policy.toml", b"max_epsilon = 0", "max_epsilon must be a number from 0.01"),
        ("policy.toml", b"max_epsilon = nan", "max_epsilon must be"),
        ("policy.toml", b"max_epsilon = 0,5", "not valid TOML"),
        ("policy.toml", b"min_cell = true", "min_cell must be a whole number"),
        ("policy.toml", b"models = []", "models must be a list"),
        ("policy.toml", b"format_version = 2", "newer"),
        ("policy.toml", bytes(range(256)), "policy.toml: is not"),
        ("policy.toml.txt", b"secure = true", "rename it"),
        ("Policy.toml", b"secure = true", "rename it"),
    ],
)
def test_a_policy_that_cannot_be_read_stops_the_tool(name, content, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        ReadmissionTool()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_written_policy_reads_the_same_however_it_is_saved(encoding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = Policy(secure=True, max_epsilon=1, max_delta=1e-7, min_cell=5, models=["Größe"], upload_rows=False)
    Path("policy.toml").write_text(policy_text(policy), encoding=encoding, newline="\r\n")
    assert tools_policy() == policy


def test_run_tries_a_policy(us130, wards, no_plots):
    Path("policy.toml").write_text('secure = true\nmin_cell = 10\nmin_patients = 90\nmodels = ["logistic-exact"]')
    Path("task.toml").write_text(
        '[outcome]\ncolumn = "died"\n[features.age]\ncentre = 55\nunit = 10\n'
        '[features.ward]\nlevels = ["north", "south", "burns"]'
    )
    run = ["run", "--policy", "policy.toml", "--task", "task.toml", "--data", wards["a"].parent, "--out", "out"]
    code, said, _ = us130(*run)
    assert code == 0
    for words in ("ward: burns into north", "d dropped out: the policy has min_patients = 90", "totals over 3 clinics"):
        assert words in said
    assert "ward: burns into north" in Path("out/report.html").read_text()
    assert json.loads(Path("out/metrics.json").read_text())["privacy"]["cost"]["auroc"]["without"] > 0.5
    for flags, key in ((["--model", "svm"], "models"), (["--option", "min_cell=9"], "min_cell")):
        code, _, error = us130(*run, *flags)
        assert (code, f"the policy has {key} = " in error) == (2, True)


def test_a_session_keeps_to_a_policy():
    def total(session, events):
        return session.send("sum", {"sums": {"events": events}})["sums"]["events"]

    inbox = []
    assert us130_app.run_local(total, [1, 2, 4], policy={"secure": True}, on_payloads=inbox.append)["clinic_001"] == 7
    assert all("masked_words" in payload for payload in inbox[1])
    for key, value in {"secure": True, "min_clinics": 4, "max_epsilon": 1, "min_cell": 10, "min_patients": 5}.items():
        inbox = []
        with pytest.raises(RunError, match=f"the policy has {key}"):
            us130_app.run_local(total, [1, 2, 4], secure=False, policy={key: value}, on_payloads=inbox.append)
        assert of_rows(json.dumps(payload) for payloads in inbox for payload in payloads) == []


@pytest.mark.timeout(200)
def test_across_processes_a_new_tool_refuses_less_than_its_policy_and_trains_by_its_defaults(
    us130, files, tmp_path, monkeypatch
):
    assert us130("new-tool", "tool", "--secure", "--epsilon", 2)[0] == 0
    text = Path("tool/policy.toml").read_text()
    asked = {"secure": True, "max_epsilon": 2, "max_delta": 1e-6, "min_clinics": 3}
    assert tomllib.loads(text) == asked | {"format_version": 1, "upload_rows": True}
    assert all(part.startswith("# ") and " = " in part.splitlines()[-1] for part in text.split("\n\n")[1:])
    form = {
        one["name"]: one["default"] for one in yaml.safe_load(Path("tool/app.yml").read_text())["config"]["hyperparams"]
    }
    assert [form[name] for name in ("secure", "epsilon", "federated_rounds")] == ["true", "2.0", "47"]

    with running_platform(tmp_path / "volumes") as platform:
        everyone = [platform.start(name, shutil.copytree("tool", tmp_path / name)) for name in files]
        platform.wait(lambda container: container.said("DATA_LIST_CLIENT_SEND"), everyone)
        platform.train(files, form | {"federated_rounds": 9})
        for container in everyone:
            assert (container.error, list(container.model)) == (None, ["model.json"])
            record = (container.volumes / "output/record.csv").read_text()
            assert Counter(lines_of(record, "payload")["form"]) == {"noised and masked": 6, "in the clear": 3}
            uploads = [container.outputs[name] for name in ("coefficients.csv", "explanation.html", "predictions.csv")]
            uploads += [container.model["model.json"], container.outputs["report"]]
            recorded = lines_of(record, "file", "model", "output")[["bytes", "sha256"]]
            assert recorded.to_numpy().tolist() == sizes_and_hashes(uploads)

        relayed, relay = [], FLNetInMemoryController.send_data_to_aggregator
        monkeypatch.setattr(
            FLNetInMemoryController, "send_data_to_aggregator", lambda *sent: relayed.append(sent[-1]) or relay(*sent)
        )
        platform.train(files, form | {"epsilon": 0, "secure": "false"})
        errors = [container.error for container in everyone if container.error]
        assert errors
        assert all("secure = true" in error and "max_epsilon = 2" in error for error in errors)
        assert not any(container.model or container.outputs for container in everyone)
        assert (len(relayed) >= 2, of_rows(relayed)) == (True, [])
