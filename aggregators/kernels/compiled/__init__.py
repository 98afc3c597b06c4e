"""The kernels of the extra `fast`. Importing `device` does not import numba; its first kernel does."""
