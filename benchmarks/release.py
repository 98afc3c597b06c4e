"""The code of an earlier commit, for the benchmarks that race against it."""

import io
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "25b09a0"


@contextmanager
def checked_out(commit):
    """A temporary folder with the commit's packages, to put on PYTHONPATH."""
    archive = subprocess.check_output(["git", "archive", commit, "aggregators", "clients", "us130_app"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)
