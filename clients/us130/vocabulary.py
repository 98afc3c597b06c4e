"""The fixed vocabulary and scaling that give every clinic the same columns without an exchange.

Levels were chosen by how often they occur, not by their outcomes. Any change here changes what saved
models mean: it needs a new ENCODER_VERSION, with the old one kept for them.
"""

import re
from bisect import bisect_right

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables.cells import plain_value
from clients.tasks.features import MISSING, OTHER, Feature
from clients.us130.cells import age_decade
from clients.us130.columns import DISCHARGE, DRUGS
from clients.us130.descriptions import admission_source_code, admission_type_code, discharge_code
from clients.us130.features import Coded, Count

DEATH_OR_HOSPICE = {"11", "13", "14", "19", "20", "21"}


def died(discharge: str) -> bool:
    """Whether a stay ended in death or hospice, after which a readmission means nothing."""
    return discharge_code(discharge) in DEATH_OR_HOSPICE


_CHAPTERS = {
    1: "infection", 140: "neoplasm", 240: "other endocrine", 280: "blood", 290: "mental", 320: "nervous",
    390: "other circulatory", 460: "other respiratory", 520: "digestive", 580: "other genitourinary",
    630: "pregnancy", 680: "skin", 710: "musculoskeletal", 740: "congenital", 780: "other symptoms", 800: "injury",
}  # fmt: skip
_COMMON_DIAGNOSES = {
    "250": "diabetes", "250.1": "diabetic ketoacidosis", "250.4": "diabetic kidney disease",
    "250.6": "diabetic neuropathy", "250.7": "diabetic vascular disease", "276": "fluid disorder",
    "401": "hypertension", "403": "hypertensive kidney disease", "410": "heart attack",
    "414": "chronic ischemic heart disease", "427": "arrhythmia", "428": "heart failure", "434": "stroke",
    "486": "pneumonia", "491": "chronic bronchitis", "496": "airway obstruction", "585": "chronic kidney disease",
    "599": "urinary tract disorder", "786": "chest symptoms",
}  # fmt: skip
_DIAGNOSES = dict.fromkeys([*_COMMON_DIAGNOSES.values(), *_CHAPTERS.values(), "aftercare (V code)", "external cause"])


def _diagnosis(cell: str) -> str:
    """An ICD-9 code's group. 38, 038 and 38.0 are one code, and so are 250.83 and 250,83."""
    text = plain_value(cell).replace(",", ".")
    if re.fullmatch(r"v[0-9]{1,2}(\.[0-9]*)?", text):
        return plain_value("aftercare (V code)")
    if re.fullmatch(r"e[089][0-9]{2}(\.[0-9]*)?", text):
        return plain_value("external cause")
    match = re.fullmatch(r"0*([1-9][0-9]{0,2})(?:(\.[0-9])[0-9]*)?", text)
    if match is None:
        return text
    chapter = list(_CHAPTERS.values())[bisect_right(list(_CHAPTERS), int(match[1])) - 1]
    return plain_value(_COMMON_DIAGNOSES.get(match[1] + (match[2] or "")) or _COMMON_DIAGNOSES.get(match[1], chapter))


def _doubt_diagnoses(cells: Array) -> str | None:
    """Nearly any number under 1000 is an ICD-9 code, so only the whole column can show that it was renumbered.

    About half of US-130's diagnoses are among the common ones, and few category numbers fall on those by chance.
    pandas gives a missing category the number -1.
    """
    distinct, counts = np.unique(cells, return_counts=True)
    codes = [plain_value(cell) for cell in distinct]
    common = counts[[code in _COMMON_DIAGNOSES for code in codes]].sum()
    if len(cells) >= 30 and all(code.removeprefix("-").isdigit() for code in codes) and common < 0.2 * len(cells):
        return (
            "holds only whole numbers, and few of the usual ICD-9 diagnoses; if they are category numbers, "
            "they are misread as ICD-9, so restore the codes or empty the column"
        )
    return None


def _doubt_ages(cells: Array) -> str | None:
    if len(cells) >= 10 and {age_decade(cell) for cell in set(cells)} <= {"0", "10"}:
        return "says that every age is under 20; check that it holds years, not numbered brackets"
    return None


def _as_spelled(levels: str) -> dict[str, str]:
    return {level: level for level in levels.split()}


def _codes_up_to(last: int, levels: dict[str, str]) -> str:
    taken = " ".join(levels.values()).split()
    return " ".join(str(code) for code in range(1, last + 1) if str(code) not in taken)


_ADMISSIONS = {
    "emergency": "1",
    "urgent": "2",
    "elective": "3",
    "not available": "5",
    "unmapped": "8",
    MISSING: "6",
}
_DISCHARGES = {
    "home": "1", "another hospital": "2", "skilled nursing": "3", "intermediate care": "4", "other inpatient care": "5",
    "home health service": "6", "left against advice": "7", "rehabilitation": "22", "long-term care": "23",
    "psychiatric hospital": "28", "swing bed": "15", "unmapped": "25", MISSING: "18",
}  # fmt: skip
_SOURCES = {
    "emergency room": "7", "physician referral": "1", "clinic referral": "2", "HMO referral": "3", "hospital": "4",
    "skilled nursing": "5", "other facility": "6", "unmapped": "9 15 20 21", MISSING: "17",
}  # fmt: skip
_SPECIALTIES = """InternalMedicine Emergency/Trauma Family/GeneralPractice Cardiology Surgery-General Nephrology
Orthopedics Orthopedics-Reconstructive Radiologist Pulmonology Psychiatry Urology ObstetricsandGynecology
Surgery-Cardiovascular/Thoracic Gastroenterology Surgery-Vascular Surgery-Neuro PhysicalMedicineandRehabilitation
Oncology Hematology/Oncology"""
_RARE_SPECIALTIES = """Pediatrics Neurology Pediatrics-Endocrinology Otolaryngology Endocrinology Surgery-Thoracic
Psychology Podiatry Surgery-Cardiovascular Pediatrics-CriticalCare Hematology Gynecology Hospitalist Radiology Surgeon
Surgery-Plastic Osteopath Ophthalmology InfectiousDiseases SurgicalSpecialty Pediatrics-Pulmonology
Obsterics&Gynecology-GynecologicOnco Obstetrics Anesthesiology-Pediatric Rheumatology Pathology OutreachServices
Anesthesiology Surgery-Maxillofacial PhysicianNotFound Surgery-Colon&Rectal Pediatrics-Neurology Surgery-Pediatric
Endocrinology-Metabolism AllergyandImmunology Psychiatry-Child/Adolescent Cardiology-Pediatric DCPTEAM
Pediatrics-Hematology-Oncology Dentistry Pediatrics-AllergyandImmunology Pediatrics-EmergencyMedicine Resident
Surgery-PlasticwithinHeadandNeck Psychiatry-Addictive Pediatrics-InfectiousDiseases Dermatology Proctology Speech
SportsMedicine Perinatology Neurophysiology"""
_NO, _YES = "no n false 0", "yes y true 1"

_AGE_GROUPS = ["under 50"] * 5 + ["50-69"] * 2 + ["70-79"] + ["80 and over"] * 2 + [MISSING]
_UNMEASURED = {"not measured": ""}

FEATURES: list[Feature] = [
    Count("time_in_hospital", "days in hospital", 4, 3, most=14, steps=15),
    Count("num_lab_procedures", "lab tests", 43, 20, most=132, steps=24, step=4),
    Count("num_procedures", "procedures", 1, 2, most=6, steps=7),
    Count("num_medications", "medications", 16, 8, most=81, steps=24, step=2),
    Count("number_diagnoses", "diagnoses", 7, 2, most=16, steps=11),
    Count("number_outpatient", "outpatient visits in the past year", log=True, most=42, steps=8),
    Count("number_emergency", "emergency visits in the past year", log=True, most=76, steps=8),
    Count("number_inpatient", "inpatient stays in the past year", log=True, most=21, steps=13),
    Coded(
        "age", {f"{year}-{year + 9}": str(year) for year in range(0, 100, 10)}, "age",
        empty=OTHER, key=age_decade, ordered=True, reference_level=7, doubt=_doubt_ages, group_names=_AGE_GROUPS,
    ),
    Coded("gender", {"female": "female f", "male": "male m"}, "sex", empty=OTHER, rare="unknown/invalid unknown"),
    Coded("race", _as_spelled("Caucasian AfricanAmerican Hispanic Asian"), "race", rare="other"),
    Coded("admission_type_id", _ADMISSIONS, "admission", rare=_codes_up_to(8, _ADMISSIONS), key=admission_type_code),
    Coded(DISCHARGE, _DISCHARGES, "discharged to", rare=_codes_up_to(30, _DISCHARGES), key=discharge_code),
    Coded("admission_source_id", _SOURCES, "admitted from", rare=_codes_up_to(26, _SOURCES), key=admission_source_code),
    Coded("payer_code", _as_spelled("MC HM SP BC MD CP UN CM OG PO DM"), "payer", rare="CH WC OT MP SI FR"),
    Coded("medical_specialty", _as_spelled(_SPECIALTIES), "specialty", rare=_RARE_SPECIALTIES, reference_level=20),
    *(
        Coded(
            f"diag_{rank}", {name: plain_value(name) for name in _DIAGNOSES}, f"diagnosis {rank}",
            key=_diagnosis, doubt=_doubt_diagnoses,
        )
        for rank in (1, 2, 3)
    ),
    Coded("max_glu_serum", _UNMEASURED | _as_spelled("Norm >200 >300"), "serum glucose", empty="not measured"),
    Coded("A1Cresult", _UNMEASURED | _as_spelled("Norm >7 >8"), "HbA1c", empty="not measured"),
    *(Coded(drug, {"no": "no false"} | _as_spelled("steady up down"), drug, empty=OTHER) for drug in DRUGS),
    Coded("change", {"no": _NO, "yes": f"ch {_YES}"}, "diabetes medication changed", empty=OTHER),
    Coded("diabetesMed", {"no": _NO, "yes": _YES}, "on diabetes medication", empty=OTHER),
]  # fmt: skip
