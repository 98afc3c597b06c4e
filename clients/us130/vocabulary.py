"""The fixed vocabulary and scaling that give every clinic the same columns without an exchange.

Levels were chosen by how often they occur, not by their outcomes. Any change here changes what saved
models mean: it needs a new ENCODER_VERSION, with the old one kept for them.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables.cells import age_decade, plain_value
from clients.us130.columns import DISCHARGE, DRUGS
from clients.us130.descriptions import admission_source_code, admission_type_code, discharge_code

ENCODER_VERSION = 1
MISSING, OTHER = "not recorded", "other"
DEATH_OR_HOSPICE = {"11", "13", "14", "19", "20", "21"}


def died(discharge: str) -> bool:
    """Whether a stay ended in death or hospice, after which a readmission means nothing."""
    return discharge_code(discharge) in DEATH_OR_HOSPICE


@dataclass(frozen=True)
class Number:
    """Enters linear models as (x - centre) / unit, or without a unit as log2(1 + x). Missing is the centre."""

    column: str
    title: str
    centre: float
    unit: float | None
    #: The largest value in UCI's table.
    most: int
    #: Trees see it in `bins` steps of `step`; the last takes all that is larger.
    bins: int
    step: int = 1

    @property
    def names(self) -> list[str]:
        return [f"{self.title} (per {self.unit:g})" if self.unit else f"{self.title} (per doubling of 1 + visits)"]


@dataclass(frozen=True)
class Category:
    """One column for each level but the first, which is the reference."""

    column: str
    title: str
    #: Each level's name, with its spellings.
    spellings: dict[str, str]
    #: The level of an empty cell.
    missing: str = MISSING
    #: Valid values that are too rare for a level of their own.
    rare: str = ""
    #: What a cell comes down to, before it is looked up.
    key: Callable[[str], str] = plain_value
    ordered: bool = False
    reference: int = 0
    #: Given the recorded cells of a column, says why they may be misread though each is valid; else None.
    doubt: Callable[[Array], str | None] | None = None
    levels: list[str] = field(init=False, default_factory=list)
    _codes: dict[str, int] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.levels.extend(dict.fromkeys([*self.spellings, self.missing, OTHER]))
        for level, spellings in [*self.spellings.items(), (OTHER, self.rare)]:
            self._codes.update(dict.fromkeys(spellings.casefold().split(), self.levels.index(level)))
        self._codes[""] = self.levels.index(self.missing)

    def code(self, cell: str) -> int:
        """The cell's level; -1 if the vocabulary has never heard of it."""
        return self._codes.get(self.key(cell), -1)

    @property
    def names(self) -> list[str]:
        reference = self.levels[self.reference]
        return [f"{self.title}: {level} (vs {reference})" for level in self.levels if level != reference]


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

FEATURES: list[Number | Category] = [
    Number("time_in_hospital", "days in hospital", 4, 3, most=14, bins=15),
    Number("num_lab_procedures", "lab tests", 43, 20, most=132, bins=24, step=4),
    Number("num_procedures", "procedures", 1, 2, most=6, bins=7),
    Number("num_medications", "medications", 16, 8, most=81, bins=24, step=2),
    Number("number_diagnoses", "diagnoses", 7, 2, most=16, bins=11),
    Number("number_outpatient", "outpatient visits in the past year", 0, None, most=42, bins=8),
    Number("number_emergency", "emergency visits in the past year", 0, None, most=76, bins=8),
    Number("number_inpatient", "inpatient stays in the past year", 0, None, most=21, bins=13),
    Category(
        "age", "age", {f"{year}-{year + 9}": str(year) for year in range(0, 100, 10)},
        missing=OTHER, key=age_decade, ordered=True, reference=7, doubt=_doubt_ages,
    ),
    Category("gender", "sex", {"female": "female f", "male": "male m"}, missing=OTHER, rare="unknown/invalid unknown"),
    Category("race", "race", _as_spelled("Caucasian AfricanAmerican Hispanic Asian"), rare="other"),
    Category("admission_type_id", "admission", _ADMISSIONS, rare=_codes_up_to(8, _ADMISSIONS), key=admission_type_code),
    Category(DISCHARGE, "discharged to", _DISCHARGES, rare=_codes_up_to(30, _DISCHARGES), key=discharge_code),
    Category(
        "admission_source_id", "admitted from", _SOURCES, rare=_codes_up_to(26, _SOURCES), key=admission_source_code
    ),
    Category("payer_code", "payer", _as_spelled("MC HM SP BC MD CP UN CM OG PO DM"), rare="CH WC OT MP SI FR"),
    Category("medical_specialty", "specialty", _as_spelled(_SPECIALTIES), rare=_RARE_SPECIALTIES, reference=20),
    *(
        Category(
            f"diag_{rank}", f"diagnosis {rank}", {name: plain_value(name) for name in _DIAGNOSES},
            key=_diagnosis, doubt=_doubt_diagnoses,
        )
        for rank in (1, 2, 3)
    ),
    Category("max_glu_serum", "serum glucose", {"not measured": ""} | _as_spelled("Norm >200 >300"), "not measured"),
    Category("A1Cresult", "HbA1c", {"not measured": ""} | _as_spelled("Norm >7 >8"), "not measured"),
    *(Category(drug, drug, {"no": "no false"} | _as_spelled("steady up down"), missing=OTHER) for drug in DRUGS),
    Category("change", "diabetes medication changed", {"no": _NO, "yes": f"ch {_YES}"}, missing=OTHER),
    Category("diabetesMed", "on diabetes medication", {"no": _NO, "yes": _YES}, missing=OTHER),
]  # fmt: skip

#: The names of the design matrix's columns.
COLUMN_NAMES = [name for feature in FEATURES for name in feature.names]
