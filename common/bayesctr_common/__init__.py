"""Provide the utilities that the other packages share and that are not specific to advertising.

These are errors, file and timestamp utilities, Numba support, threads and collective operations.
"""
