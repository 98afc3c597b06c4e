import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from clients import InputError
from clients.us130.synthetic import synthetic_table
from us130_app import load, partition
from us130_app.choices import PARTITIONS


@pytest.mark.parametrize("scheme", PARTITIONS)
def test_every_row_is_dealt_once_and_no_patient_is_shared(scheme, dataset):
    clinics = partition(dataset, 7, scheme)
    parts = [clinics.test, *clinics.readable.values()]
    assert sorted(np.concatenate([part.encounters for part in parts])) == sorted(dataset.cohort.encounters)
    assert not any(set(clinics.test.patients) & set(part.patients) for part in parts[1:])
    shared = sum(len(set(part.patients)) for part in parts) > len(set(dataset.cohort.patients))
    assert shared == (scheme == "round-robin")


def test_the_skews_are_what_their_names_say():
    dataset = load("synthetic")
    ages, sizes, rates = (partition(dataset, 5, scheme).table() for scheme in ("age", "size-skew", "label-skew"))
    assert ages["mean age"].diff().min() > 3
    assert sizes["patients"].iloc[0] / sizes["patients"].iloc[-1] == pytest.approx(14, rel=0.02)
    assert rates["readmitted"].is_monotonic_decreasing
    assert rates["readmitted"].iloc[0] > 3 * rates["readmitted"].iloc[-1]
    first = partition(dataset, 5, "specialty").readable["clinic_001"].feature("medical_specialty")
    assert np.mean(first == 0) > 2 * np.mean(dataset.cohort.feature("medical_specialty") == 0)


@pytest.mark.parametrize("ids", [lambda ids: ids * 5, lambda ids: "P-" + ids.astype(str)])
def test_a_fifth_is_held_out_whatever_the_ids_look_like(ids, frame):
    assert len(partition(load(frame.assign(patient_nbr=ids(frame["patient_nbr"])))).test) == pytest.approx(
        0.2 * len(frame), rel=0.2
    )


def test_with_test_data_all_rows_train_and_shared_patients_leave_the_test(frame):
    train = load(frame[:3000])
    clinics = partition(train, test=load(frame[3000:]))
    assert clinics.describe()["train_rows"] == len(train.cohort)
    assert not set(clinics.test.patients) & set(train.cohort.patients)
    assert "their patient ids are in the training data" in clinics.describe()["notes"][-1]
    with pytest.raises(InputError, match="every patient of the test data"):
        partition(train, test=train)


def test_without_ids_each_row_of_each_file_is_its_own_patient(frame, tmp_path):
    bare = frame.drop(columns=["encounter_id", "patient_nbr"]).assign(discharge_disposition_id=1)
    pd.concat([bare[:1000], bare[:1]]).to_csv(tmp_path / "a.csv")
    bare[1000:2000].to_csv(tmp_path / "b.csv")
    bare[1000:2000][::-1].to_csv(tmp_path / "c.csv")
    dataset = load(tmp_path)
    assert "repeats the encounters of b.csv" in dataset.unreadable["c.csv"]
    assert len(set(dataset.cohort.patients)) == 2001
    assert len(partition(dataset).test) == pytest.approx(400, rel=0.15)
    assert len(partition(dataset, test=load(bare[1900:3000])).test) == 1000  # a copied row is still found


def test_a_missing_age_is_not_taken_for_the_oldest(frame):
    half = load(frame.assign(age=np.where(frame.index % 2, "[40-50)", "?")))
    assert list(partition(half, 2).table()["mean age"]) == [45, 45]
    assert partition(load(frame.assign(age="")), 2).table()["mean age"].isna().all()
    by_age = partition(load(frame.assign(age=frame["age"].mask(frame["patient_nbr"] % 2 == 0, ""))), 3, "age")
    unknown = [part.groups()["age: not recorded"].mean() for part in by_age.readable.values()]
    assert unknown == pytest.approx([0.5] * 3, abs=0.1)


def test_the_synthetic_cohort_is_seeded_and_has_recurring_patients():
    table = synthetic_table(2000)
    pd.testing.assert_frame_equal(table, synthetic_table(2000))
    assert table.shape == (2000, 50)
    assert table["patient_nbr"].duplicated().mean() > 0.2


def test_the_synthetic_cohort_has_the_real_columns(real_path):
    with zipfile.ZipFile(real_path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("diabetic_data.csv") and "MACOSX" not in name)
        assert list(pd.read_csv(archive.open(name), nrows=0)) == list(synthetic_table(10))


@pytest.fixture
def server(frame, monkeypatch):
    """Serves a zip on loopback, in place of UCI's."""
    content, archive = frame[:500].to_csv(index=False).encode(), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("__MACOSX/set/._diabetic_data.csv", "x")
        zipped.writestr("set/diabetic_data.csv", content)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(self.server.status)
            self.end_headers()
            self.wfile.write(self.server.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.requests, http.status, http.body = 0, 200, archive.getvalue()
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("US130_URL", f"http://127.0.0.1:{http.server_port}/data.zip")
        monkeypatch.setattr("us130_app.data.uci.SHA256", hashlib.sha256(content).hexdigest())
        yield http
        http.shutdown()


def test_the_download_happens_once_and_only_when_asked_for(server, monkeypatch, tmp_path, frame):
    assert (load(rows=100).source, server.requests) == ("synthetic", 0)
    assert [load("uci").source, load("uci").source, load().source, server.requests] == [
        "uci",
        "uci",
        "uci",
        1,
    ]
    (tmp_path / "cache/diabetic_data.csv").write_text("damaged")
    assert (len(load("uci").cohort) > 400, server.requests) == (True, 2)
    frame.to_csv(tmp_path / "mine.csv")
    monkeypatch.setenv("US130_DATA", str(tmp_path / "mine.csv"))
    assert load().source == "mine.csv"


@pytest.mark.parametrize(
    ("status", "cut", "message"),
    [(404, None, "could not be downloaded"), (200, 900, "checksum"), (200, None, "checksum")],
)
def test_a_bad_download_is_refused_and_not_kept(status, cut, message, server, monkeypatch, tmp_path):
    server.status, server.body = status, server.body[:cut]
    monkeypatch.setattr("us130_app.data.uci.SHA256", "0" * 64)
    with pytest.raises(InputError, match=message):
        load("uci")
    assert list((tmp_path / "cache").iterdir()) == []
