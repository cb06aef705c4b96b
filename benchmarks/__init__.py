"""Benchmarks of bayesctr's speed and prediction quality. Run them with `make bench`.

Each benchmark is a module whose `run_benchmark` function yields the rows of its result tables.
On the command line, each benchmark is named by a PART argument, as in `make bench ARGS=sweep`.
docs/design/benchmarks.md has the results.

    speed/       Throughput, latency and memory.
    quality/     Log-loss, calibration and exploration.
    paper/       The experiments of Pan et al., who introduced the Sparse Factorization Machine.
    baselines/   Other libraries to compare with. They run in their own Python environment.
    common/      Code that several benchmarks share.
"""
