import shlex
import shutil

import pytest
from release_support import ROWS

import us130_app

# The script needs the release's internals, and the stored tool runs only from a copy of its own folder.
collect_ignore = ["stored", "write_stored.py"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_rows(monkeypatch, tmp_path):
    monkeypatch.delenv("US130_DATA", raising=False)
    monkeypatch.setenv("US130_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(ROWS, "rows.csv")


@pytest.fixture(scope="session")
def stored_data():
    return us130_app.load(ROWS)


@pytest.fixture(scope="session")
def three_clinics(stored_data):
    return us130_app.partition(stored_data, 3, "size-skew", seed=1)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a `us130` command in this process, checks its exit code, and returns what it printed."""
    from us130_app.cli import main

    def run(line, exits=0):
        monkeypatch.setattr("sys.argv", ["us130", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = "".join(capsys.readouterr())
        assert (ended.value.code or 0) == exits, printed
        return printed

    return run
