"""Writing a tool's folder."""

import base64
import hashlib
import re
import shutil
import tempfile
import zipfile
from importlib import metadata, resources
from pathlib import Path

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import write_csv
from clients.us130.synthetic import synthetic_table
from us130_app.tool.app import TEST_DATA
from us130_app.tool.config import app_yml

_DISTRIBUTION = "flnet-aggregators"
_PACKAGES = ("aggregators", "clients", "us130_app")
_TEST_ROWS = 3000


def _write_wheel(folder: Path) -> Path:
    """This very code as a wheel: the project is not on PyPI, and its source tree may be long gone."""
    installed = metadata.distribution(_DISTRIBUTION)
    stem = f"{_DISTRIBUTION.replace('-', '_')}-{installed.version}"
    files: dict[str, bytes] = {}
    for package in _PACKAGES:
        root = Path(str(resources.files(package)))
        found = (file for file in sorted(root.rglob("*")) if file.is_file() and file.suffix != ".pyc")
        files |= {file.relative_to(root.parent).as_posix(): file.read_bytes() for file in found}
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    digests = {
        name: base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        for name, data in files.items()
    }
    record = "".join(f"{name},sha256={digests[name]},{len(data)}\n" for name, data in files.items())
    files[f"{stem}.dist-info/RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n".encode()
    folder.mkdir()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return wheel


def _fill(folder: Path, name: str) -> None:
    for template in Path(__file__).with_name("template").iterdir():
        if template.is_file():  # dot files are kept under other names, which packaging tools leave alone
            shutil.copyfile(template, folder / template.name.replace("dot-", "."))
    (folder / "app.yml").write_text(app_yml(name), encoding="utf-8")
    write_csv(folder / TEST_DATA, synthetic_table(_TEST_ROWS))
    wheel = _write_wheel(folder / "vendor")
    pins = [
        f"{package}=={metadata.version(package).partition('+')[0]}" for package in ("FL-Net-Python-Tool-API", "torch")
    ]
    (folder / "requirements.txt").write_text("\n".join([*pins, f"./vendor/{wheel.name}", ""]), encoding="utf-8")


def write_tool(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(entry.name != ".git" for entry in folder.iterdir())):
        raise InputError(f"{printable(folder)} already exists and is not empty; choose a new folder")
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "us130-tool"
    with tempfile.TemporaryDirectory() as draft:  # so that a failure leaves no half-written tool
        _fill(Path(draft), name)
        folder.mkdir(parents=True, exist_ok=True)
        for entry in Path(draft).iterdir():
            shutil.move(entry, folder / entry.name)
