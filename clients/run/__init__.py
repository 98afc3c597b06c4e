"""A clinic's way through a run."""
