"""What `make` and pip do on the laptops that teams bring."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import us130_app
from clients import RunError
from us130_app.tool.scaffold import write_tool

ROOT = Path(__file__).parents[1]
MAKE = shutil.which("make")
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def make_venv(folder, versions):
    """With only these Pythons on the path. Each is this one under another version number, and makes no real venv."""
    for name, version in versions.items():
        (folder / name).write_text(
            f'#!/bin/sh\n[ "$1" = -m ] && echo {name} && exit\n'
            f'exec "{sys.executable}" -c "import ensurepip, sys; sys.version_info = {version}; $2"\n'
        )
        (folder / name).chmod(0o755)
    command = [MAKE, "--file", ROOT / "Makefile", ".venv/bin/python"]
    return subprocess.run(command, cwd=folder, env={"PATH": str(folder)}, capture_output=True, text=True)


@pytest.mark.skipif(not MAKE, reason="needs make")
@pytest.mark.parametrize("default", [(3, 10, 9), (3, 14, 0)])
def test_make_finds_a_python_that_fits_or_says_which_to_install(default, tmp_path):
    ended = make_venv(tmp_path, {"python3": default})
    assert (ended.returncode, ended.stdout) == (2, "")
    assert "Install Python 3.11, 3.12 or 3.13" in ended.stderr
    ended = make_venv(tmp_path, {"python3.13": (3, 13, 5), "python3.11": (3, 11, 0)})
    assert (ended.returncode, ended.stdout) == (0, "python3.13\n")


@pytest.mark.parametrize(
    ("system", "machine", "needed", "pinned"),
    [
        ("linux", "x86_64", True, True),
        ("win32", "AMD64", True, True),
        ("darwin", "arm64", True, False),
        ("darwin", "x86_64", False, False),
    ],
)
def test_torch_is_asked_for_only_where_it_has_a_wheel(system, machine, needed, pinned):
    lines = [*DEPENDENCIES, *(ROOT / "constraints.txt").read_text().splitlines()]
    laptop = {"sys_platform": system, "platform_machine": machine}
    assert [Requirement(line).marker.evaluate(laptop) for line in lines if line.startswith("torch")] == [needed, pinned]


@pytest.mark.parametrize(("machine", "takes_the_newest"), [("x86_64", False), ("arm64", True)])
def test_an_intel_mac_gets_a_cryptography_that_has_a_wheel(machine, takes_the_newest):
    laptop = {"sys_platform": "darwin", "platform_machine": machine}
    asked = [Requirement(line) for line in DEPENDENCIES if line.startswith("cryptography")]
    bounds = [one.specifier for one in asked if not one.marker or one.marker.evaluate(laptop)]
    assert all("48.0.0" in bound for bound in bounds)
    assert all("49.0.0" in bound for bound in bounds) == takes_the_newest


def test_without_torch_a_tool_is_written_and_a_network_says_what_it_needs(clinics, tmp_path, monkeypatch):
    monkeypatch.setattr("us130_app.tool.scaffold.find_spec", lambda name: None)
    write_tool(tmp_path / "tool")
    assert "torch" in (tmp_path / "tool/requirements.txt").read_text().split()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(RunError, match="needs torch"):
        us130_app.simulate(clinics, "mlp", rounds=1, baselines=False)
