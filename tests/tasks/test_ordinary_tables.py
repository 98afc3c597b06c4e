"""Headers, cells and files as laboratories, registries and statistics programs write them."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from clients import Category, InputError, Model, Number, Task
from clients.storage import restore
from clients.tasks.task_file import read_task, task_content, task_from
from us130_app import load, partition, simulate
from us130_app.data.export import write_clinics, write_predictions


@pytest.fixture
def read(tmp_path):
    def read(text, *features, **settings):
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        return load(tmp_path / "a.csv", task=Task(features, "y", **settings))

    return read


def column(*cells, separator=","):
    return f"x{separator}y\n" + "".join(f"{cell}{separator}1\n" for cell in cells)


def assert_values(dataset, expected):
    np.testing.assert_array_equal(dataset.cohort.values.ravel(), np.float32(expected))


TWINS = [("NEUT%", "NEUT#"), ("CD4+", "CD4-"), ("BL.AA", "BL..AA"), ("T", "t"), ("age>65", "age<65")]


@pytest.mark.parametrize(("first", "second"), TWINS)
def test_columns_with_like_names_are_each_read(first, second, read):
    text = f"{second},{first},y\n1,2,1\n"
    assert_values(read(text, Number(first), Number(second)), [2, 1])
    alone = read(text, Number(first))
    assert_values(alone, [2])
    assert f"not used: the columns {second}." in alone.notes[0]


@pytest.mark.parametrize(("first", "second"), TWINS)
def test_a_column_does_not_stand_in_for_one_with_a_like_name(first, second, read):
    with pytest.raises(InputError) as refusal:
        read(f"{second},y\n1,1\n", Number(first), ignore=[second] if first in ("T", "BL.AA") else [])
    assert f"has no column {first}; it has {second}," in str(refusal.value)


def test_like_names_may_still_change_their_case(read):
    assert_values(read("bl..aa,bl.aa,y\n1,2,1\n", Number("BL.AA"), Number("BL..AA")), [2, 1])


def test_a_full_stop_makes_no_other_site(read):
    assert set(read("x,site,y\n1,MN,1\n2,mn.,0\n", Number("x"), site="site").cohort.sites) == {"MN"}


def test_a_task_file_keeps_its_few_letters_beyond_ascii(tmp_path):
    text = 'site = "inst"\n[outcome]\ncolumn = "status"\n[features.age]\ntitle = "考绞澄抗"\ncentre = 60\nunit = 9\n'
    (tmp_path / "t.toml").write_text(text + "# A note on the table.\n" * 20, encoding="utf-8")
    assert read_task(tmp_path / "t.toml").features[0].title == "考绞澄抗"


def test_case_spacing_and_separators_make_no_difference(read):
    assert_values(read("neut %,C_Peptide (pmol),y\n1,2,1\n", Number("NEUT%"), Number("c-peptide pmol")), [1, 2])


@pytest.mark.parametrize("levels", [["None", "Mild", "Severe"], ["-", "+", "++"]])
def test_listed_levels_are_apart_from_empty_cells_for_derive_too(levels, tmp_path):
    table = pd.DataFrame({"x": [*levels, "", "NA"], "y": 1})
    task = Task([Category("x", levels)], "y").adding(Number("known"), derive=lambda rows: rows["x"].notna())
    assert_values(load(table, task=task), [0, 1, 1, 1, 2, 1, 3, 0, 3, 0])
    write_clinics(table, 1, None, 0, tmp_path, task)
    assert_values(load(tmp_path, task=task), [0, 1, 1, 1, 2, 1, 3, 0, 3, 0])


@pytest.mark.parametrize("negative", [[], ["-"]])
def test_an_outcome_of_plus_and_minus(negative, read):
    dataset = read("x,y\n+,+\n-,-\n+,-\n-,\n", Category("x", ["-", "+"]), positive=["+"], negative=negative)
    assert dataset.cohort.labels.tolist() == [1, 0, 0]


def test_a_checkbox_is_its_label_or_nothing(read):
    box = Category("x", ["no", "Asthma"], empty="no", missing=[-9])
    assert_values(read(column("Asthma", "", "NA", -9), box), [1, 0, 0, 2])
    assert read(column(*[""] * 20), box).notes == []


def test_a_bound_is_read_as_its_number_with_a_note(read):
    dataset = read(column(70, "> 89", "<0.5", "≥90", "<= -2"), Number("x", centre=50, unit=20))
    assert_values(dataset, [70, 89, 0.5, 90, -2])
    assert dataset.notes == [
        "a.csv: 4 values have < or > before their number, and are read as that number (column x, first in row 3)"
    ]


def test_a_value_outside_the_limits_is_not_recorded(read):
    dataset = read(column(0, 99999, 30, -1), Number("x", log=True, limits=(0, 30)))
    assert_values(dataset, [0, np.nan, 30, np.nan])
    assert "2 values are outside the limits 0 to 30" in dataset.notes[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Number("x", limits=(3, 1)), "the lower first"),
        (lambda: Number("x", limits=5), "must be a list of numbers"),
        (lambda: Category("x", ["a"], empty="b"), "empty names 'b'"),
        (lambda: Task([Number("x")], "y", decimal=";"), "decimal: must be"),
    ],
)
def test_a_slip_in_a_setting_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_what_settles_a_mark_that_could_separate_thousands(read, tmp_path):
    x, cells = Number("x", unit=1e5), (140, "139.526")
    assert_values(read(column(*cells), x), [140, 139.526])
    assert_values(read("x;z;y\n140;0.5;1\n139.526;1;1\n", x, Number("z")), [140, 0.5, 139.526, 1])
    assert_values(read(column(*cells, separator=";"), x, decimal="."), [140, 139.526])
    assert_values(read(column(*cells, separator=";"), x, decimal=","), [140, 139526])
    with pytest.raises(InputError, match="state the mark in the task"):
        read(column(*cells, separator=";"), x)
    with pytest.raises(InputError, match='the task has decimal = ","'):
        read(column(*cells, 2.5), x, decimal=",")
    typed = pd.DataFrame({"x": [140, 139.526], "y": 1})
    typed.to_excel(tmp_path / "a.xlsx", index=False)
    for data in (typed, tmp_path / "a.xlsx"):
        assert_values(load(data, task=Task([x], "y", decimal=",")), [140, 139.526])


@pytest.mark.parametrize(("stated", "other"), [".,", ",."])
def test_a_file_saved_with_the_other_mark_does_not_turn_a_thousand_into_one(read, stated, other):
    features = [Number(name, unit=1000) for name in ("count", "dose", "weight")]
    text = f"count;dose;weight;y\n1{stated}010;0{other}5;70;1\n2{stated}500;1;80;1\n"
    with pytest.raises(InputError, match=f'row 2, column count: .* the task has decimal = "{stated}", but'):
        read(text, *features, decimal=stated)
    # Without such a cell nothing is in doubt, and a file that shows both marks does not contradict the task.
    assert_values(read(text, *features[1:], decimal=stated), [0.5, 70, 1, 80])
    assert_values(read(text.replace("70", f"70{stated}5"), *features, decimal=stated), [1.01, 0.5, 70.5, 2.5, 1, 80])


def test_a_date_is_centred_before_it_is_rounded(read):
    days = np.arange(20240101, 20240108)
    cohort = read(column(*days), Number("x", centre=20240104, unit=2)).cohort
    assert cohort.design().ravel().tolist() == [-1.5, -1, -0.5, 0, 0.5, 1, 1.5]
    assert cohort.values.std() == 2
    beside = read("x,z,y\n20240101,0.7,1\n", Number("x", centre=20240104), Number("z", centre=0.7), groups=["z"]).cohort
    assert (beside.design()[0, 1], list(beside.groups())) == (0, ["z: 0.7 and over"])
    assert read(column(1), Number("x", centre=2020, unit=2)).cohort.values.dtype == np.float32


WARD = pd.DataFrame({"dose": [1.5, 99.9, np.nan, 139.526], "ward": ["a b", "c", "c", "a b"], "y": [1, 0, 0, 1]})
TASK = Task([Number("dose", unit=99, missing=[99.9]), Category("ward", ["a b", "c"])], "y")


def as_r(separator, quoting=csv.QUOTE_NONNUMERIC):
    named = WARD.set_axis(list("1234"))
    return lambda path: named.to_csv(path, sep=separator, index_label=False, quoting=quoting, na_rep="NA")


WRITERS = {
    "write.table.txt": as_r(" "),
    "commas.csv": as_r(","),
    "tabs.tsv": as_r("\t", csv.QUOTE_MINIMAL),
    "no names.txt": lambda path: WARD.to_csv(path, sep=" ", index=False, na_rep="NA"),
    "a.dta": lambda path: WARD.astype({"dose": "float32", "ward": "category"}).to_stata(path),
    "a.json": lambda path: WARD.to_json(path, orient="records"),
    "a.jsonl": lambda path: WARD.to_json(path, orient="records", lines=True),
    **{f"a.csv.{suffix}": WARD.to_csv for suffix in ("gz", "bz2", "xz")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_programs_files_are_read(name, tmp_path):
    WRITERS[name](tmp_path / name)
    dataset = load(tmp_path / name, task=TASK)
    assert_values(dataset, [1.5, 0, np.nan, 1, np.nan, 1, 139.526, 0])
    assert (dataset.cohort.labels.tolist(), dataset.source) == ([1, 0, 0, 1], name)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.arff", "@relation ward", "is a Weka file, which is not read; save it as CSV"),
        ("a.sav", "$FL2", "is an SPSS file"),
        ("a.dta", "dose,ward,y", "cannot be read as a .dta table"),
        ("a.csv.gz", "dose,ward,y", "cannot be read"),
        ("a.csv", "id,dose,ward,y\n1,1,5,c,1\n2,2,5,c,0\n", "row 2: has 5 cells, but the header has 4"),
        ("a.txt", "dose ward y other\n1 c 1 0\n c 1 0\n", "row 3: has 3 cells"),
    ],
)
def test_a_file_that_is_not_read_is_named_for_what_it_is(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name, task=TASK)


def test_a_folder_gives_its_stata_files_unless_it_has_plainer_ones(tmp_path):
    WRITERS["a.dta"](tmp_path / "a.dta")
    assert list(load(tmp_path, task=TASK).files) == ["a.dta"]
    WARD.to_csv(tmp_path / "a.csv")
    dataset = load(tmp_path, task=TASK)
    assert (list(dataset.files), dataset.notes[0][:15]) == (["a.csv"], "not read: a.dta")


def test_split_never_takes_the_place_of_the_data(tmp_path):
    WARD.to_csv(data := tmp_path / "clinic_001.csv")
    before = data.read_bytes()
    for out, holdout in ((tmp_path, None), (tmp_path / "out", data)):
        with pytest.raises(InputError, match="already"):
            write_clinics(data, 1, None, 0, out, TASK, holdout)
    assert data.read_bytes() == before


def test_a_packed_file_has_the_limit_of_a_zip(tmp_path, monkeypatch):
    monkeypatch.setattr("clients.tables.files._SMALL_BYTES", 1000)
    pd.concat([WARD] * 5000).to_csv(tmp_path / "a.csv.xz", index=False)
    with pytest.raises(InputError, match="unpacks to over 200 times"):
        load(tmp_path / "a.csv.xz", task=TASK)


@pytest.mark.parametrize(
    ("task", "version"),
    [
        (TASK, 1),
        (replace(TASK, decimal=","), 2),
        (TASK.adding(Number("x", limits=(0, 9))), 2),
        (TASK.adding(Category("x", ["no", "ticked"], empty="no")), 2),
        (TASK.adding(Number("dose%")), 2),
    ],
)
def test_a_newer_format_is_written_only_where_it_is_needed(task, version):
    content = task_content(task)
    again = task_from(json.loads(json.dumps(content)))
    assert (content["format_version"], again.features, again.decimal) == (version, task.features, task.decimal)


@pytest.fixture(scope="module")
def limited():
    task = Task([Number("x", limits=(0, 9))], "y")
    return simulate(partition(load("synthetic", rows=200, task=task), 2), "logistic-exact", baselines=False).model


def test_a_model_keeps_its_limits_in_format_3(limited, tmp_path):
    assert json.loads(limited.save(tmp_path).read_text())["format_version"] == 3
    with pytest.warns(UserWarning, match="outside the limits"):
        stray, empty = Model.load(tmp_path).probabilities(pd.DataFrame({"x": [99999, np.nan]}))
    assert stray == empty


def test_predictions_never_take_the_place_of_the_data(limited, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "a.csv").write_text("x\n1\n")
    (tmp_path / "data/a.csv").symlink_to(tmp_path / "a.csv")
    for data, out in (("a.csv", "a.csv"), ("data", "data/a.csv"), ("data", "a.csv"), ("a.csv", "new/../a.csv")):
        with pytest.raises(InputError, match="the data would be lost"):
            write_predictions(limited, str(tmp_path / data), tmp_path / out)
    assert (tmp_path / "a.csv").read_text() == "x\n1\n"


def test_split_writes_a_number_as_a_number(tmp_path):
    cells = ["-4.9e-05", "+1E3", "-3 ", "-1+A1"]
    write_clinics(pd.DataFrame({"x": 1, "y": 1, "z": cells}), 1, None, 0, tmp_path, Task([Number("x")], "y"))
    assert pd.read_csv(tmp_path / "clinic_001.csv")["z"].tolist() == [*cells[:3], "'-1+A1"]


@pytest.mark.parametrize("content", ["[1]", "3", "[", '"ab"'])
def test_a_damaged_record_of_a_save_is_named_and_nothing_is_removed(content, tmp_path):
    old = tmp_path / ".us130-saving/old"
    old.mkdir(parents=True)
    for file, text in ((old / ".placed.json", content), (old / "model.json", "old"), (tmp_path / "a", "mine")):
        file.write_text(text)
    with pytest.raises(OSError, match=r"is damaged.*\.placed\.json"):
        restore(tmp_path)
    assert ((old / "model.json").read_text(), (tmp_path / "a").read_text()) == ("old", "mine")


@pytest.mark.parametrize(("positive", "question"), [([1], "y"), ([2, "dead"], "whether y is '2' or 'dead'")])
def test_what_is_predicted_reads_as_part_of_a_sentence(positive, question):
    assert Task([Number("x")], "y", positive=positive).words.question == question


@pytest.mark.skipif(not os.environ.get("TABLES_DATA"), reason="needs the real tables: set TABLES_DATA")
def test_a_trial_whose_headers_differ_only_in_dots():
    file, names = Path(os.environ["TABLES_DATA"]) / "opt.csv", ["BL.AA", "BL..AA", "V5.PD.avg"]
    cohort = load(file, task=Task([Number(name) for name in names], "Group", positive=["T"])).cohort
    np.testing.assert_array_equal(cohort.values, pd.read_csv(file)[names].to_numpy(np.float32))
