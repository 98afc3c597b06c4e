"""Files as clinics really save them: the same encoding as the clean file, or a message that says why not."""

import csv
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import us130_app
from clients import COLUMN_NAMES, US130, InputError
from clients.tasks.encoder import for_prediction
from us130_app.data.dataset import tables

PLATFORM_NAMES = {
    "patient_nbr": "patient_id", "age": "age_age_group_bracket", "gender": "sex_assigned_at_birth",
    "weight": "body_weight",
    "diabetesMed": "diabetes_medication_prescribed", "number_inpatient": "number_of_inpatient_visits",
    "number_emergency": "number_of_emergency_visits", "number_outpatient": "number_of_outpatient_visits",
    "number_diagnoses": "number_of_diagnoses", "num_medications": "number_of_medications",
    "num_procedures": "number_of_procedures", "num_lab_procedures": "number_of_lab_procedures",
    "time_in_hospital": "length_of_stay", "admission_source_id": "admission_source",
    "discharge_disposition_id": "discharge_disposition", "admission_type_id": "admission_type",
    "encounter_id": "encounter_identifier", "diag_1": "primary_diagnosis", "diag_2": "secondary_diagnosis",
    "diag_3": "tertiary_diagnosis", "max_glu_serum": "maximum_glucose_serum", "A1Cresult": "hb_a1c",
    "change": "medication_change", "readmitted": "hospital_readmission",
}  # fmt: skip
NUMBERS = [
    "patient_nbr",
    "time_in_hospital",
    "num_medications",
    "number_inpatient",
    "discharge_disposition_id",
]


@pytest.fixture(scope="module")
def clean(frame):
    """`height` is a column of the platform's export that is not read, so it can hold any text."""
    return frame.head(300).astype(str).assign(height="café")


def each(change, *columns):
    return lambda t: t.assign(**{name: t[name].map(change) for name in columns or t})


def text(edit=lambda t: t, before="", encoding="utf-8", **options):
    return lambda t: (before + edit(t).to_csv(**{"index": False} | options)).encode(encoding)


def platform_export(table):
    export = table.rename(columns=PLATFORM_NAMES).replace({"race": {"?": ""}, "payer_code": {"?": ""}})
    return export.assign(age="", gender="", weight="", patient_number="", age_age_years="").iloc[:, ::-1]


DESCRIPTIONS = {
    "admission_type_id": {"1": "Emergency", "2": "urgent", "3": "Elective", "5": "Not Available", "6": "NULL"},
    "discharge_disposition_id": {
        "1": "Discharged to home", "3": "Discharged/transferred to SNF", "7": "Left AMA", "11": "Expired",
        "13": "Hospice / home", "18": "", "25": "Not Mapped",
        "22": "Discharged/transferred to another rehab fac including rehab units of a hospital .",
    },
    "admission_source_id": {"1": " Physician Referral", "4": "Transfer from a hospital", "7": " Emergency Room"},
}  # fmt: skip


def described(table):
    return table.replace(DESCRIPTIONS)


VARIANTS = {
    "platform export": text(platform_export),
    "semicolons": text(sep=";"),
    "tabs": text(sep="\t"),
    "Excel's sep line": text(before="sep=;\n", sep=";"),
    **{encoding: text(encoding=encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    **{encoding: text(encoding=encoding) for encoding in ("utf-32", "utf-32-le", "utf-32-be")},
    "a DOS code page": text(lambda t: t.assign(height="Müller"), encoding="cp850"),
    "Japanese notes": text(lambda t: t.assign(height="東京、病院。"), encoding="shift_jis"),
    "UTF-8 with a stray byte": lambda t: text(encoding="utf-8-sig")(t).replace("é".encode(), b"\x81", 1),
    "jumbled notes": text(lambda t: t.assign(height="ÀÉÎÕ§¶" * 50), encoding="utf-16-le"),
    "UTF-16 with a title": text(before="Übersicht \u2013 Station 3\n\n", encoding="utf-16-be"),
    "a padded header": lambda t: text()(t).replace(b"\n", b"," * 16_000 + b"\n", 1),
    "descriptions for codes": text(described),
    "CRLF": text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "title": text(before="Export, ward 3\n\n"),
    "empty rows": lambda t: text()(t).replace(b"\n", b"\n\n,,,\n", 5),
    "two exports in one": lambda t: text()(t[:100]) + text()(t[100:]),
    "quoted": text(quoting=csv.QUOTE_ALL),
    "pandas index": text(index=True),
    "headers": text(lambda t: t.rename(columns=lambda name: f" {name.upper().replace('_', ' ')} ")),
    "padded": text(each(lambda cell: f" {cell} ")),
    "upper case": text(each(lambda cell: cell if cell.startswith("syn") else cell.upper())),
    **{
        f"missing as {mark!r}": text(lambda t, mark=mark: t.replace(["?", "None"], mark)) for mark in ("NA", "NULL", "")
    },
    "scientific": text(each(lambda cell: f"{int(cell):.5E}", *NUMBERS)),
    "full width": text(each(lambda cell: "".join(chr(ord(c) + 0xFEE0) for c in cell), "race", "patient_nbr")),
    "trailing period": text(each("{}.".format, "race")),
    "a row of dashes": lambda t: text()(t).replace(b"\n", b"\n-,,-\n", 1),
    "3.0": text(each("{}.0".format, *NUMBERS)),
    "3,0": text(each("{},0".format, *NUMBERS), sep=";"),
    "250,83": text(each(lambda code: code.replace(".", ","), "diag_1", "diag_2"), sep=";"),
    "038": text(each(lambda code: code.zfill(3) if code.isdigit() else code, "diag_1")),
    "ages as years": text(each(lambda bracket: int(bracket[1:].partition("-")[0]) + 7, "age")),
    "labels 0/1": text(each(lambda label: int(label == "<30"), "readmitted")),
    "labels yes/no": text(each(lambda label: "Yes" if label == "<30" else "no", "readmitted")),
}


def assert_same(path, clean):
    found, expected = us130_app.load(path).cohort, us130_app.load(clean).cohort
    for name, values in vars(expected).items():
        np.testing.assert_array_equal(getattr(found, name), values)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_as_the_clean_file(variant, clean, tmp_path):
    (tmp_path / "a.csv").write_bytes(VARIANTS[variant](clean))
    assert_same(tmp_path / "a.csv", clean)


def test_a_workbook_with_a_cover_sheet_and_typed_cells(clean, frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["an export"]}).to_excel(book, sheet_name="cover")
        frame.head(300).replace({"diag_1": {"250.83": 250.83, "38": 38}}).to_excel(book, sheet_name="rows", startrow=2)
    assert_same(tmp_path / "a.xlsx", clean)


def test_a_zip_with_folders_and_clutter(clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("data/diabetic_data.csv", text()(clean))
        for clutter in (
            "__MACOSX/data/._diabetic_data.csv",
            "data/IDS_mapping.csv",
            "data/.DS_Store",
            "README.txt",
        ):
            archive.writestr(clutter, "x")
    assert len(us130_app.load(tmp_path / "a.zip").files) == 1
    assert_same(tmp_path / "a.zip", clean)


def cell(column, value):
    return text(lambda t: t.assign(**{column: t[column].mask(t.index == 4, value)}))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (
            cell("num_medications", "many"),
            "a.csv, row 6, column num_medications: 'many' is not a whole number",
        ),
        (cell("num_medications", "1.234"), "row 6, column num_medications"),
        (cell("number_inpatient", "-1"), "row 6, column number_inpatient"),
        (cell("age", "20-Oct"), "row 6, column age: '20-Oct' is not an age"),
        (cell("readmitted", "2"), "row 6, column readmitted: '2' is not a label"),
        (cell("readmitted", "yes"), "row 6, column readmitted: 'yes' is ambiguous"),
        (cell("patient_nbr", "#REF!"), "row 6, column patient_nbr.*spreadsheet's error"),
        (cell("patient_nbr", "8.22216E+06"), "row 6, column patient_nbr.*lost digits"),
        (text(lambda t: t.assign(race=t["payer_code"])), r"column race: '\w+' is unknown, as are \d+ of"),
        (text(lambda t: t.assign(diag_1="I50.9")), "row 2, column diag_1: 'I50.9' is unknown"),
        (cell("time_in_hospital", "999"), "row 6, column time_in_hospital: '999' looks like a code for a missing"),
        (text(each(lambda days: 24 * int(days), "time_in_hospital")), "row 2, column time_in_hospital.* is above 14"),
        (text(lambda t: t.assign(num_procedures=t["num_lab_procedures"])), "check that it holds num_procedures"),
        (text(lambda t: t.drop(columns=["age", "insulin"])), "a.csv: has no column age, insulin.* with empty cells"),
        (text(lambda t: t.drop(columns="readmitted")), "has no column readmitted.* training needs the outcome"),
        (text(lambda t: t.assign(**{"age ": "5"})), "two different columns named age"),
        (text(lambda t: t.assign(readmitted="")), "every row was left out"),
        (text(header=False), "has no header row"),
        (text(lambda t: t[:0]), "no rows"),
        (lambda t: text()(t)[:-90], "row 301: has .* cells, but the header has 51"),
        (lambda t: text()(t).replace(b"250.13", b"250,13"), "has 5[23] cells"),
        (lambda t: text()(t).replace(b",Male", b',"Male', 1), "check its quotes"),
        (lambda t: b"", "has no header row"),
        (lambda t: bytes(range(256)) * 9, "a.csv"),
        (lambda t: b"PK\x03\x04 cut short", "damaged"),
        (lambda t: b"\xd0\xcf\x11\xe0", "old or encrypted Excel"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(write, message, clean, tmp_path):
    (tmp_path / "a.csv").write_bytes(write(clean))
    with pytest.raises(InputError, match=message):
        us130_app.load(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("write", "note"),
    [
        (cell("time_in_hospital", "30"), "1 values are above 14, .* first in row 6"),
        (text(each(lambda bracket: int(bracket[1]) + 1, "age")), "every age is under 20"),
        (text(each(lambda label: int(label != "NO"), "readmitted")), "does not include later readmissions"),
        (text(lambda t: t.assign(diag_1=t.index * 7 % 700 + 1)), "column diag_1 holds only whole numbers"),
        (text(lambda t: t.assign(diag_3=t["diag_3"].factorize()[0] + 1)), "diag_3 .* category numbers"),
        (text(lambda t: t.drop(columns="payer_code")), "has no column payer_code, so it counts as not recorded"),
    ],
)
def test_what_is_possible_but_unlikely_is_read_with_a_note(write, note, clean, tmp_path):
    (tmp_path / "a.csv").write_bytes(write(clean))
    assert us130_app.load(clean).notes == []
    (found,) = us130_app.load(tmp_path / "a.csv").notes
    assert re.search(note, found)


def test_no_file_of_a_folder_is_passed_over_in_silence(clean, tmp_path):
    (tmp_path / "a.csv").write_bytes(text()(clean[:100]))
    (tmp_path / "b.txt").write_bytes(text(sep="\t", encoding="utf-16")(clean[100:]))
    for name in ("c.xls", "d.ods", "notes.txt", "README.md", ".DS_Store"):
        (tmp_path / name).write_text("x")
    dataset = us130_app.load(tmp_path)
    assert list(dataset.files) == ["a.csv", "b.txt"]
    assert [note.partition(";")[0] for note in dataset.notes] == ["not read: c.xls, d.ods, notes.txt"]
    assert_same(tmp_path, clean)


def test_a_table_is_read_even_under_a_name_that_clutter_has(clean, tmp_path):
    (tmp_path / "desktop.csv").write_bytes(text()(clean))
    (tmp_path / "desktop.ini").write_text("x")
    dataset = us130_app.load(tmp_path)
    assert (list(dataset.files), dataset.notes) == (["desktop.csv"], [])


def test_a_clinic_saved_twice_counts_once_but_clinics_may_number_their_rows_alike(clean, tmp_path):
    (tmp_path / "a.csv").write_bytes(text()(clean[:150]))
    platform_export(clean[:150]).to_excel(tmp_path / "a.xlsx")
    (tmp_path / "b.csv").write_bytes(text()(clean[150:].assign(encounter_id=clean["encounter_id"][:150].to_numpy())))
    dataset = us130_app.load(tmp_path)
    assert (list(dataset.unreadable), dataset.notes) == (["a.xlsx"], [])
    assert "repeats the encounters of a.csv" in dataset.unreadable["a.xlsx"]
    (tmp_path / "b.csv").write_bytes(text()(clean[148:]))
    assert "b.csv: 2 rows are in another file too, such as a.csv" in us130_app.load(tmp_path).notes[0]


def test_rows_left_out_are_counted(clean):
    table = clean.assign(discharge_disposition_id="1")
    table.loc[:5, "discharge_disposition_id"] = ["11", "13", "14", "19", "20", "21"]
    table.loc[5:7, "readmitted"], table.loc[8, "patient_nbr"] = "", "?"
    dataset = us130_app.load(table)
    assert dataset.left_out == {"death or hospice": 6, "no label": 2, "no patient id": 1}
    np.testing.assert_array_equal(dataset.cohort.labels, table["readmitted"][9:] == "<30")


@pytest.mark.parametrize("death", ["Expired, place unknown. Medicaid only, hospice.", "expired at home", "Hospice"])
def test_a_death_in_words_is_left_out(death, clean):
    table = clean.assign(discharge_disposition_id=[death] + ["Discharged to home"] * 299)
    assert us130_app.load(table).left_out == {"death or hospice": 1}


def test_each_of_ucis_descriptions_reads_as_its_code(real_path, clean):
    with zipfile.ZipFile(real_path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("mapping.csv") and "MACOSX" not in name)
        lines = [line for line in csv.reader(archive.read(name).decode().splitlines()) if line[0]]
    starts = [place for place, line in enumerate(lines) if line[1] == "description"]
    assert len(starts) == 3
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        column, pairs = lines[start][0], lines[start + 1 : end]
        coded, worded = (clean[: len(pairs)].assign(**{column: cells}) for cells in zip(*pairs, strict=True))
        np.testing.assert_array_equal(encode(worded).cohort.values, encode(coded).cohort.values)
        assert us130_app.load(worded).left_out == us130_app.load(coded).left_out


def test_columns_that_people_drop_count_as_empty(clean):
    dropped = clean.drop(columns=["payer_code", "medical_specialty"])
    assert_same(dropped, clean.assign(payer_code="?", medical_specialty="?"))


def test_diagnoses_without_decimals_are_not_taken_for_category_numbers(clean):
    whole = clean["diag_1"].str.partition(".")[0].replace("V57", "?")
    assert us130_app.load(clean.assign(diag_1=whole)).notes == []


def test_category_numbers_are_noticed_with_pandas_mark_for_a_missing_one(clean):
    codes = clean["diag_3"].mask(clean["diag_3"] == "?").astype("category").cat.codes
    assert codes.min() == -1
    assert "category numbers" in us130_app.load(clean.assign(diag_3=codes)).notes[-1]


def test_ids_in_a_frames_index_are_read(clean):
    assert_same(clean.set_index(["encounter_id", "patient_nbr"]), clean)


def test_a_sheet_may_leave_out_the_empty_cells_that_end_a_row(clean, tmp_path):
    table = clean[:40].drop(columns="height").assign(readmitted=[None, *clean["readmitted"][1:40]])
    book = openpyxl.Workbook()
    for row in [list(table), *table.values.tolist()]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert_same(tmp_path / "a.xlsx", table)


def test_a_note_can_be_given_without_its_count_whatever_the_file_is_called(clean, tmp_path):
    name = "ward 3 rows {x}.csv"
    table = clean.assign(race=["Martian"] * 7 + ["Asian"] * 293, discharge_disposition_id=[11] * 7 + [1] * 293)
    (tmp_path / name).write_bytes(text()(table) + b",,\n" * 7)
    notes = for_prediction(tables(tmp_path / name, US130)[1][name](), US130).notes
    assert [note.count for note in notes] == [7, 7, 7]
    for note in notes:
        assert note.without_count().startswith(name)
        assert note.without_count() == str(note).replace("7", "some").replace(", first in row 2", "")


def encode(table):
    return for_prediction(tables(table, US130)[1]["DataFrame"](), US130)


def test_a_row_is_encoded_by_the_fixed_vocabulary_alone(clean):
    row = clean[:1].assign(time_in_hospital=10, number_inpatient=3, num_medications="", age="[20-30)", gender="Male",
                           medical_specialty="Astrology", diag_1="038.9", diag_2="250.60",
                           diag_3="V57", A1Cresult="")  # fmt: skip
    encoded = encode(row)
    design = dict(zip(COLUMN_NAMES, encoded.cohort.design()[0], strict=True))
    expected = {
        "days in hospital (per 3)": 2, "inpatient stays in the past year (per doubling of 1 + visits)": 2,
        "medications (per 8)": 0, "age: 20-29 (vs 70-79)": 1, "age: 80-89 (vs 70-79)": 0, "sex: male (vs female)": 1,
        "specialty: other (vs not recorded)": 1, "diagnosis 1: infection (vs diabetes)": 1,
        "diagnosis 2: diabetic neuropathy (vs diabetes)": 1, "diagnosis 3: aftercare (V code) (vs diabetes)": 1,
    }  # fmt: skip
    assert {name: design[name] for name in expected} == expected
    assert not any(value for name, value in design.items() if name.startswith("HbA1c"))
    assert "1 unknown values count as 'other' (column medical_specialty, first in row 2)" in str(encoded.notes[0])
    np.testing.assert_array_equal(encode(pd.concat([clean, row])).cohort.design()[-1], list(design.values()))


def test_the_real_table_is_read_whole_and_known(real):
    assert (len(real.cohort), real.left_out, real.notes) == (99_343, {"death or hospice": 2423}, [])
    clinics = us130_app.partition(real)
    assert (len(clinics.test), clinics.describe()["train_rows"]) == (19_858, 79_485)


def test_the_tutorials_clinic_and_its_platform_export_get_the_same_probabilities(real_path, model):
    files = [real_path.with_name(name) for name in ("clinic_001.csv", "clinic_001_platform_export.csv")]
    if not all(file.exists() for file in files):
        pytest.skip("needs the tutorial's first clinic beside the real data")
    cohorts = (for_prediction(tables(file, US130)[1][file.name](), US130).cohort for file in files)
    plain, export = (model.predict(cohort).set_index("encounter_id").sort_index() for cohort in cohorts)
    assert len(plain) == 783
    pd.testing.assert_frame_equal(plain, export, check_exact=True)


def test_clinics_whose_few_features_agree_are_not_taken_for_copies(clean, tmp_path):
    task = US130.without(*(feature.column for feature in US130.features if feature.column != "gender"))
    rows = clean.drop(columns="encounter_id").sort_values("patient_nbr").drop_duplicates("patient_nbr")
    for name, part in {"a": rows[:100], "b": rows[100:]}.items():
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    assert us130_app.load(tmp_path, task=task).unreadable == {}
