import pytest

from us130_app.tool.scaffold import write_tool

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings


@pytest.fixture(scope="session")
def tool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools") / "My Tool"
    write_tool(folder)
    return folder


@pytest.fixture
def in_tool(tool, tmp_path, monkeypatch):
    monkeypatch.chdir(tool)
    monkeypatch.setattr(system_settings, "model_dir", str(tmp_path / "model"))


@pytest.fixture(scope="session")
def files(frame, tmp_path_factory):
    """Three clinics' files; `a` coordinates."""
    folder = tmp_path_factory.mktemp("clinics")
    for place, name in enumerate("abc"):
        frame[frame["patient_nbr"] % 3 == place].to_csv(folder / f"{name}.csv", index=False)
    return {name: folder / f"{name}.csv" for name in "abc"}
