"""What US-130's numbered codes stand for, in the words of UCI's IDS_mapping.csv.

Some copies of the data hold these descriptions in place of the numbers. The codes described as NULL are not listed,
because that word is read as a missing value, which is what they mean.
"""

from collections.abc import Callable
from functools import partial

from clients.tables.cells import plain_value
from clients.tables.header import plain_name

_ADMISSION_TYPES = {
    1: "Emergency",
    2: "Urgent",
    3: "Elective",
    4: "Newborn",
    5: "Not Available",
    7: "Trauma Center",
    8: "Not Mapped",
}
_DISCHARGES = {
    1: "Discharged to home",
    2: "Discharged/transferred to another short term hospital",
    3: "Discharged/transferred to SNF",
    4: "Discharged/transferred to ICF",
    5: "Discharged/transferred to another type of inpatient care institution",
    6: "Discharged/transferred to home with home health service",
    7: "Left AMA",
    8: "Discharged/transferred to home under care of Home IV provider",
    9: "Admitted as an inpatient to this hospital",
    10: "Neonate discharged to another hospital for neonatal aftercare",
    11: "Expired",
    12: "Still patient or expected to return for outpatient services",
    13: "Hospice / home",
    14: "Hospice / medical facility",
    15: "Discharged/transferred within this institution to Medicare approved swing bed",
    16: "Discharged/transferred/referred another institution for outpatient services",
    17: "Discharged/transferred/referred to this institution for outpatient services",
    19: "Expired at home. Medicaid only, hospice.",
    20: "Expired in a medical facility. Medicaid only, hospice.",
    21: "Expired, place unknown. Medicaid only, hospice.",
    22: "Discharged/transferred to another rehab fac including rehab units of a hospital .",
    23: "Discharged/transferred to a long term care hospital.",
    24: "Discharged/transferred to a nursing facility certified under Medicaid but not certified under Medicare.",
    25: "Not Mapped",
    26: "Unknown/Invalid",
    27: "Discharged/transferred to a federal health care facility.",
    28: "Discharged/transferred/referred to a psychiatric hospital of psychiatric distinct part unit of a hospital",
    29: "Discharged/transferred to a Critical Access Hospital (CAH).",
    30: "Discharged/transferred to another Type of Health Care Institution not Defined Elsewhere",
}
_ADMISSION_SOURCES = {
    1: "Physician Referral",
    2: "Clinic Referral",
    3: "HMO Referral",
    4: "Transfer from a hospital",
    5: "Transfer from a Skilled Nursing Facility (SNF)",
    6: "Transfer from another health care facility",
    7: "Emergency Room",
    8: "Court/Law Enforcement",
    9: "Not Available",
    10: "Transfer from critial access hospital",
    11: "Normal Delivery",
    12: "Premature Delivery",
    13: "Sick Baby",
    14: "Extramural Birth",
    15: "Not Available",
    18: "Transfer From Another Home Health Agency",
    19: "Readmission to Same Home Health Agency",
    20: "Not Mapped",
    21: "Unknown/Invalid",
    22: "Transfer from hospital inpt/same fac reslt in a sep claim",
    23: "Born inside this hospital",
    24: "Born outside this hospital",
    25: "Transfer from Ambulatory Surgery Center",
    26: "Transfer from Hospice",
}


def _read_code(codes: dict[str, str], cell: str) -> str:
    return codes.get(plain_name(cell)) or plain_value(cell)


def _code_reader(*descriptions: dict[int, str]) -> Callable[[str], str]:
    """A task travels to worker processes, and a lambda could not."""
    codes = {plain_name(text): str(code) for wording in descriptions for code, text in wording.items()}
    return partial(_read_code, codes)


admission_type_code = _code_reader(_ADMISSION_TYPES)
#: UCI misspells one description, and people correct it.
admission_source_code = _code_reader(_ADMISSION_SOURCES, {10: "Transfer from critical access hospital"})
_listed_discharge = _code_reader(_DISCHARGES)


def discharge_code(cell: str) -> str:
    """A death must not be trained on as "other", so its description counts even if it was shortened.

    >>> [discharge_code(cell) for cell in ("3.0", "Left AMA", "Expired at home", "Hospice")]
    ['3', '7', '11', '13']
    """
    code = _listed_discharge(cell)
    if code.startswith("expired"):
        return "11"
    return "13" if code.startswith("hospice") else code
