"""A file costs in proportion to its size. Each is read in a process whose memory is capped."""

import json
import subprocess
import sys
import zipfile

import openpyxl
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

READER = """
import json, resource, sys
from pathlib import Path
import numpy as np, openpyxl, pandas as pd
from clients import InputError, Model
from us130_app import load
from us130_app.data.export import write_clinics

folder = Path(sys.argv[1])
wide = pd.DataFrame(np.zeros((2, 100_000)))
tries = {file.name: lambda file=file: load(file).cohort for file in folder.iterdir()}
tries["wide frame"] = lambda: load(wide)
tries["model.json"] = lambda: Model.load(folder)
tries["split"] = lambda: write_clinics(folder / "padded.csv", 2, "iid", 0, folder / "split")
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
outcomes = {}
for name, read in tries.items():
    try:
        outcomes[name] = repr(read())
    except (InputError, MemoryError) as error:
        outcomes[name] = repr(error)
print(json.dumps(outcomes))
"""


def write_sheet(path, table, far_cell):
    book = openpyxl.Workbook()
    for row in [list(table), *table.values.tolist()]:
        book.active.append(row)
    book.active[far_cell].number_format = "0.00"
    book.save(path)


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    header, _, body = frame.to_csv(index=False, lineterminator="\n").partition("\n")
    (folder / "clean.csv").write_text(f"{header}\n{body}")
    (folder / "padded.csv").write_text(f"{header}{',' * 16_334}\n{body}")
    for name, count in (("named.csv", 16_000), ("wide.csv", 100_000)):
        (folder / name).write_text(f"{header},{','.join(f'c{n}' for n in range(count))}\n{body}")
    (folder / "commas.csv").write_text("," * 40_000_000)
    (folder / "model.json").write_text(f"[{'[],' * 6_000_000}[]]")
    frame[:1000].to_csv(folder / "short.csv")
    write_sheet(folder / "padded.xlsx", frame[:1000], "XFD1")
    write_sheet(folder / "vast.xlsx", frame[:10], "A20000")
    book = openpyxl.load_workbook(folder / "vast.xlsx")
    book.active["XFD1"] = "remark"
    book.save(folder / "vast.xlsx")
    for name, member in (("bomb.zip", "a.csv"), ("bomb.xlsx", "[Content_Types].xml")):
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(member, bytes(70 << 20))
    with zipfile.ZipFile(folder / "many.zip", "w") as archive:
        for number in range(10_001):
            archive.writestr(f"{number}.csv", "")
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    return json.loads(subprocess.check_output([sys.executable, "-c", READER, folder], timeout=120))


def test_padding_and_unknown_columns_cost_nothing(outcomes, folder):
    assert outcomes["clean.csv"].startswith("Cohort(3,9")
    assert outcomes["padded.csv"] == outcomes["named.csv"] == outcomes["clean.csv"]
    assert outcomes["padded.xlsx"] == outcomes["short.csv"]
    written = sum(file.stat().st_size for file in (folder / "split").iterdir())
    assert written == pytest.approx((folder / "clean.csv").stat().st_size, rel=0.02)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wide.csv", "has 100,050 columns, and the limit is 16,384"),
        ("wide frame", "has 100,000 columns, and the limit is 16,384"),
        ("vast.xlsx", "spans over 100,000,000 cells"),
        ("bomb.zip", "unpacks to over 200 times its size"),
        ("bomb.xlsx", "unpacks to over 200 times its size"),
        ("many.zip", "holds 10,001 tables, and the limit is 10,000"),
        ("commas.csv", "does not fit in this computer's memory"),
        ("model.json", "does not fit in this computer's memory"),
    ],
)
def test_past_a_limit_the_refusal_states_it(name, message, outcomes):
    assert message in outcomes[name]
