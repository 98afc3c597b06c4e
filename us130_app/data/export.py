"""The commands that write tables: one file a clinic, and predictions."""

from pathlib import Path

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.errors import InputError
from clients.model import Model
from clients.storage import write_csv
from clients.tables.encoder import every_row, for_prediction
from us130_app.data.dataset import Data, tables
from us130_app.data.partitions import assign, clinic_name


def write_clinics(data: Data, clinics: int, scheme: str, seed: int, out: Path) -> tuple[str, list[int]]:
    """Deal out all rows of one table, with their cells as they are. Returns the source, and each file's size."""
    source, readers, _ = tables(data)
    if len(readers) > 1:
        raise InputError(f"{source} holds {len(readers)} tables; give the one to split")
    if out.is_dir() and any(out.glob("clinic_*.csv")):
        raise InputError(f"{printable(out)} already holds clinic files; remove them, or choose another --out")
    table = next(iter(readers.values()))()
    homes = assign(every_row(table).cohort, clinics, scheme, seed)
    sizes: list[int] = np.bincount(homes, minlength=clinics).tolist()
    if not all(sizes):
        raise InputError(f"{len(table)} rows are too few for {clinics} clinics under {scheme}; use fewer clinics")
    frame = pd.DataFrame(np.stack([column.cells() for column in table.columns], axis=1))
    frame.columns = [column.header for column in table.columns]
    for index in range(clinics):
        write_csv(out / f"{clinic_name(index)}.csv", frame[homes == index])
    return source, sizes


def write_predictions(model: Model, data: str, out: Path) -> tuple[pd.DataFrame, list[str]]:
    if out.suffix.lower() in (".xlsx", ".xls", ".json", ".parquet", ".zip", ".gz"):
        raise InputError(f"{printable(out)}: predictions are written as CSV; give --out a name that ends in .csv")
    if out.exists() and Path(data).exists() and (out.samefile(data) or out.resolve().parent.samefile(data)):
        raise InputError("--out is a file of --data; choose another, or the data would be lost")
    _, readers, notes = tables(data)
    encoded = {name: for_prediction(read()) for name, read in readers.items()}
    parts = [
        model.predict(part.cohort).assign(**{"file": name} if len(readers) > 1 else {})
        for name, part in encoded.items()
    ]
    predictions = pd.concat(parts, ignore_index=True)
    write_csv(out, predictions)
    return predictions, notes + [note for part in encoded.values() for note in part.notes]
