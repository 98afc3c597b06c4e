"""The real data set: downloaded only when asked for, checked, and kept."""

import hashlib
import os
import tempfile
from pathlib import Path

import pooch

from clients.errors import InputError
from clients.storage import naming
from clients.tables.files import sources
from clients.us130.task import US130

URL = "https://archive.ics.uci.edu/static/public/296/diabetes+130-us+hospitals+for+years+1999-2008.zip"
#: Of the CSV, because copies of the zip around it differ.
SHA256 = "0689e7ec031237dc63031b938805c48377748761a3b26acab621567afa24df97"
FILE = "diabetic_data.csv"


def _cache_file() -> Path:
    return Path(os.environ.get("US130_CACHE") or pooch.os_cache("flnet-aggregators")) / FILE


def cached() -> Path | None:
    file = _cache_file()
    return file if file.is_file() and pooch.file_hash(str(file)) == SHA256 else None


def fetch() -> Path:
    if file := cached():
        return file
    file, url = _cache_file(), os.environ.get("US130_URL") or URL
    fix = "download the zip yourself, and give its path as --data"
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        archive, draft = Path(scratch) / "download.zip", Path(scratch) / FILE
        try:
            pooch.HTTPDownloader(timeout=60)(url, str(archive), None)
        except OSError as error:
            raise InputError(f"{url} could not be downloaded ({type(error).__name__}); {fix}") from None
        copies = (source.read() for source in sources(archive, US130.header)[0] if source.name.endswith(FILE))
        content = next((copy for copy in copies if hashlib.sha256(copy).hexdigest() == SHA256), None)
        if content is None:
            raise InputError(f"the download holds no {FILE} with the expected checksum; try again, or {fix}")
        with naming(file):
            draft.write_bytes(content)
            draft.replace(file)
    return file
