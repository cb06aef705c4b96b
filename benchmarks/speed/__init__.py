"""Benchmarks of throughput, latency and memory use.

A machine's speed varies over time, so most of these benchmarks measure bayesctr and its baseline
alternately, `REPETITION_COUNT` times each, and report the medians.
"""
