import shlex
import shutil

import pytest
from fd30137_support import STORED

# The script needs the release's internals, and the stored tool runs only from a copy of its own folder.
collect_ignore = ["stored", "write_fd30137.py"]


@pytest.fixture(autouse=True)
def _among_the_stored_files(monkeypatch, tmp_path):
    """Each test works in a copy of `stored/`, as a team would that has updated the package."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "work"))


@pytest.fixture
def succeeds(monkeypatch, capsys):
    """Runs a `us130` command in this process, which must exit with 0."""
    from us130_app.cli import main

    def run(line):
        monkeypatch.setattr("sys.argv", ["us130", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code, "".join(capsys.readouterr())

    return run
