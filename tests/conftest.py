import gc
import os
import signal
import traceback
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import us130_app
from aggregators.kernels.devices import TorchDevice, cuda_available
from clients.us130.synthetic import synthetic_table
from tests.outcomes.rows import four_hospitals

_SEEDED = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=40, **_SEEDED)
settings.register_profile("deep", max_examples=1500, **_SEEDED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

REAL_DATA = os.environ.get("US130_DATA")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="with -m cuda: use the real GPU, and not the stand-in")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on the strict stand-in for a GPU, or with --gpu on a real one")
    config.addinivalue_line("markers", "falls_back: a GPU's failure is the point of the test")
    # `auto` would take a GPU that the machine has, and many tests compare with the CPU's results bit for bit.
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Work that fails on a GPU is done again on the CPU, with the right result. So that alone must fail a test."""
    errors, fallback_note = [], TorchDevice.fallback_note

    def noting(device, error, *work):
        errors.append(error)
        return fallback_note(device, error, *work)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(TorchDevice, "fallback_note", noting)
        try:
            return (yield)
        finally:
            if errors and not item.get_closest_marker("falls_back"):
                cause = "".join(traceback.format_exception(errors[0]))
                pytest.fail(f"unexpected fallback to the CPU:\n{cause}", pytrace=False)


def pytest_collection_finish():
    """Imported modules and collected tests live to the end, so the garbage collector need not look at them again."""
    gc.freeze()
    gc.set_threshold(20_000)  # messages are many short-lived containers, each of which counts towards a collection


@pytest.fixture(autouse=True)
def _own_data_only(monkeypatch, tmp_path):
    """No test picks up the machine's data or download by accident."""
    monkeypatch.delenv("US130_DATA", raising=False)
    monkeypatch.setenv("US130_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of the time that a report needs, so tests that do not look at the plots leave them out."""
    monkeypatch.setattr("us130_app.report.plots.as_data_uri", lambda kind, runs: None)


@pytest.fixture
def test_mode_lock():
    """The SDK's test mode always works in /tmp/fedrun, so only one process on the machine may run it at a time."""
    with FileLock("/tmp/fedrun.lock"):
        yield


@pytest.fixture(autouse=True)
def _lock_for_the_stored_tool(request):
    """The releases' tests are frozen, so they cannot ask for the lock themselves."""
    if request.node.name.startswith("test_the_stored_tool_trains_"):
        request.getfixturevalue("test_mode_lock")


@pytest.fixture(autouse=True)
def _cuda_if_marked(request):
    if not request.node.get_closest_marker("cuda"):
        yield
    elif request.config.getoption("--gpu"):
        assert cuda_available(), "--gpu was given, but torch finds no GPU"
        yield
    else:
        from strict_cuda import strict_cuda  # it imports torch, which takes seconds

        with strict_cuda():
            yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def many_threads(monkeypatch):
    """Even the smallest round is cut into stretches, for three cores."""
    monkeypatch.setattr("aggregators.kernels.columns._STRETCH_VALUES", 1)
    monkeypatch.setattr("aggregators.kernels.columns.cores", lambda: 3)


@pytest.fixture(scope="session")
def real_path():
    if not REAL_DATA:
        pytest.skip("needs the real data: set US130_DATA to UCI's zip")
    return Path(REAL_DATA)


@pytest.fixture(scope="session")
def real(real_path):
    return us130_app.load(real_path)


@pytest.fixture(scope="session")
def frame():
    return synthetic_table(4000)


@pytest.fixture(scope="session")
def hospitals():
    return four_hospitals()


@pytest.fixture(scope="session")
def dataset(frame):
    return us130_app.load(frame)


@pytest.fixture(scope="session")
def clinics(dataset):
    return us130_app.partition(dataset, 5)


@pytest.fixture(scope="session")
def model(clinics):
    return us130_app.simulate(clinics, "logistic-exact", baselines=False).model


@pytest.fixture
def us130(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder. Returns its exit code, output and errors."""
    from us130_app.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["us130", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def ctrl_c_works():
    """A shell starts background jobs with the signal ignored, so this installs Python's usual handler."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
