"""The examples in the docstrings run, and every public name has one."""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import aggregators
import aggregators.testing
import clients
import us130_app

PACKAGES = (aggregators, clients, us130_app)
MODULES = [
    importlib.import_module(module.name)
    for package in PACKAGES
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if not module.name.endswith("__main__")
]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]
PUBLIC = {
    f"{package.__name__}.{name}": found
    for package in (*PACKAGES, aggregators.testing)
    for name in package.__all__
    if callable(found := getattr(package, name))
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_a_docstrings_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    complaints = []
    doctest.DocTestRunner().run(example, out=complaints.append)
    assert complaints == [], "".join(complaints)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_and_a_function_names_its_arguments(name):
    text = PUBLIC[name].__doc__ or ""
    assert ">>>" in text
    if inspect.isfunction(PUBLIC[name]):
        assert [argument for argument in inspect.signature(PUBLIC[name]).parameters if f"{argument}:" not in text] == []
