"""Writing a tool's folder."""

import re
import shutil
import tempfile
from importlib import metadata, resources
from importlib.util import find_spec
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from wheel.wheelfile import WheelFile

from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.catalogue import models_for
from clients.privacy.policy import POLICY_FILE
from clients.storage import write_csv
from us130_app.namesakes import PACKAGES
from us130_app.tool.app import TEST_DATA
from us130_app.tool.config import app_yml
from us130_app.tool.policy_file import policy_text
from us130_app.tool.sources import DISTRIBUTION
from us130_app.tool.wiring import EXAMPLE, TASK_FILE, Wiring

_SDK = "FL-Net-Python-Tool-API"
_TEST_ROWS = 3000
_JINJA = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)


def _write_wheel(folder: Path) -> Path:
    """This very code as a wheel: the project is not on PyPI, and its source tree may be long gone."""
    installed = metadata.distribution(DISTRIBUTION)
    stem = f"{DISTRIBUTION.replace('-', '_')}-{installed.version}"
    folder.mkdir()
    wheel = folder / f"{stem}-py3-none-any.whl"
    with WheelFile(wheel, "w") as archive:
        for package in PACKAGES:
            root = Path(str(resources.files(package)))
            for file in sorted(root.rglob("*")):
                if file.is_file() and file.suffix != ".pyc":
                    archive.write(str(file), file.relative_to(root.parent).as_posix())
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            archive.writestr(f"{stem}.dist-info/{name}", installed.read_text(name) or "")
    return wheel


def _write_template(folder: Path, wiring: Wiring) -> None:
    for template in Path(__file__).with_name("template").iterdir():
        # Dot files are kept under other names, which packaging tools leave alone.
        file = folder / template.name.replace("dot-", ".").removesuffix(".jinja")
        if template.suffix == ".jinja":
            text = _JINJA.from_string(template.read_text(encoding="utf-8")).render(
                wiring=wiring, models=models_for(wiring.task.target)
            )
            file.write_text(text, encoding="utf-8")
        elif template.is_file() and (template.name != EXAMPLE or wiring.has_example):
            shutil.copyfile(template, file)


def _fill(folder: Path, name: str, cuda: bool, wiring: Wiring) -> None:
    _write_template(folder, wiring)
    for inside, file in wiring.sources.files.items():
        (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / inside)
    if wiring.task_file:
        shutil.copyfile(wiring.task_file, folder / TASK_FILE)
    if wiring.policy:
        (folder / POLICY_FILE).write_text(policy_text(wiring.policy), encoding="utf-8")
    if cuda:  # the platform's pipeline passes no build arguments, so the Dockerfile's default must change
        dockerfile = folder / "Dockerfile"
        dockerfile.write_bytes(dockerfile.read_bytes().replace(b"ARG CUDA=false", b"ARG CUDA=true"))
    declared = app_yml(
        name, wiring.task.words.question, wiring.defaults, [*wiring.models, *models_for(wiring.task.target)]
    )
    (folder / "app.yml").write_text(declared, encoding="utf-8")
    write_csv(folder / TEST_DATA, wiring.task.made_up(_TEST_ROWS))
    wheel = _write_wheel(folder / "vendor")
    # The image gets the torch that the team has tried. An Intel Mac has none, and its image gets the newest.
    torch = f"torch=={metadata.version('torch').partition('+')[0]}" if find_spec("torch") else "torch"
    pins = [f"{_SDK}=={metadata.version(_SDK)}", torch, *wiring.sources.requirements()]
    (folder / "requirements.txt").write_text("\n".join([*pins, f"./vendor/{wheel.name}", ""]), encoding="utf-8")


def write_tool(folder: Path, *, cuda: bool = False, wiring: Wiring | None = None) -> None:
    """With `cuda`, the image gets the torch that can use a GPU, which is gigabytes larger. The platform gives none."""
    if folder.exists() and (not folder.is_dir() or any(entry.name != ".git" for entry in folder.iterdir())):
        raise InputError(f"{printable(folder)} already exists and is not empty; choose a new folder")
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "us130-tool"
    with tempfile.TemporaryDirectory() as draft:  # so that a failure leaves no half-written tool
        _fill(Path(draft), name, cuda, wiring or Wiring())
        folder.mkdir(parents=True, exist_ok=True)
        for entry in Path(draft).iterdir():
            shutil.move(entry, folder / entry.name)
