"""The soak test: inject faults into real processes under traffic, and then audit the results.

Run it with `make soak`.
"""
