"""Writing a tool's folder."""

import re
import shutil
import tempfile
from importlib import metadata, resources
from importlib.util import find_spec
from pathlib import Path

from wheel.wheelfile import WheelFile

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import write_csv
from clients.us130.synthetic import synthetic_table
from us130_app.tool.app import TEST_DATA
from us130_app.tool.config import app_yml

_DISTRIBUTION = "flnet-aggregators"
_SDK = "FL-Net-Python-Tool-API"
_PACKAGES = ("aggregators", "clients", "us130_app")
_TEST_ROWS = 3000


def _write_wheel(folder: Path) -> Path:
    """This very code as a wheel: the project is not on PyPI, and its source tree may be long gone."""
    installed = metadata.distribution(_DISTRIBUTION)
    stem = f"{_DISTRIBUTION.replace('-', '_')}-{installed.version}"
    folder.mkdir()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with WheelFile(wheel, "w") as archive:
        for package in _PACKAGES:
            root = Path(str(resources.files(package)))
            for file in sorted(root.rglob("*")):
                if file.is_file() and file.suffix != ".pyc":
                    archive.write(str(file), file.relative_to(root.parent).as_posix())
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            archive.writestr(f"{stem}.dist-info/{name}", installed.read_text(name) or "")
    return wheel


def _fill(folder: Path, name: str, cuda: bool) -> None:
    for template in Path(__file__).with_name("template").iterdir():
        if template.is_file():  # dot files are kept under other names, which packaging tools leave alone
            shutil.copyfile(template, folder / template.name.replace("dot-", "."))
    if cuda:  # the platform's pipeline passes no build arguments, so the Dockerfile's default must change
        dockerfile = folder / "Dockerfile"
        dockerfile.write_bytes(dockerfile.read_bytes().replace(b"ARG CUDA=false", b"ARG CUDA=true"))
    (folder / "app.yml").write_text(app_yml(name), encoding="utf-8")
    write_csv(folder / TEST_DATA, synthetic_table(_TEST_ROWS))
    wheel = _write_wheel(folder / "vendor")
    # The image gets the torch that the team has tried. An Intel Mac has none, and its image gets the newest.
    torch = f"torch=={metadata.version('torch').partition('+')[0]}" if find_spec("torch") else "torch"
    pins = [f"{_SDK}=={metadata.version(_SDK)}", torch]
    (folder / "requirements.txt").write_text("\n".join([*pins, f"./vendor/{wheel.name}", ""]), encoding="utf-8")


def write_tool(folder: Path, *, cuda: bool = False) -> None:
    """With `cuda`, the image gets the torch that can use a GPU, which is several gigabytes larger."""
    if folder.exists() and (not folder.is_dir() or any(entry.name != ".git" for entry in folder.iterdir())):
        raise InputError(f"{printable(folder)} already exists and is not empty; choose a new folder")
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "us130-tool"
    with tempfile.TemporaryDirectory() as draft:  # so that a failure leaves no half-written tool
        _fill(Path(draft), name, cuda)
        folder.mkdir(parents=True, exist_ok=True)
        for entry in Path(draft).iterdir():
            shutil.move(entry, folder / entry.name)
