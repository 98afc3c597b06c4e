"""The real data for the benchmarks that need it."""

import sys

import us130_app


def load(task=None):
    dataset = us130_app.load(sys.argv[1] if len(sys.argv) > 1 else None, task=task)
    if dataset.synthetic:
        sys.exit("This benchmark needs the real data: set US130_DATA, or give its path or 'uci' as the argument.")
    return dataset
