# The tests of `make quick`, on the three systems that teams bring.
# This workflow has been checked with actionlint, but it has not been run, nor have the tests on macOS or Windows.
name: quick

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: windows-latest, python: "3.12" }
          - { os: macos-latest, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      # With several workers, BLAS threads would only spin.
      OMP_NUM_THREADS: "1"
      OPENBLAS_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - name: Install OpenMP, which XGBoost needs on a Mac
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: python -m pip install --prefer-binary --constraint constraints.txt --editable ".[dev]"
      # PowerShell gives a bare @ a meaning of its own, so the list's name is quoted.
      - run: python -m pytest --numprocesses auto --dist worksteal "@tests/quick.txt"
