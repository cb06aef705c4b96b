"""Run the libraries that bayesctr is compared with: myFM, CatBoost, xLearn and Vowpal Wabbit.

CatBoost and Vowpal Wabbit have no builds for Python 3.15, so this package runs in subprocesses in
`.venv-baselines`, a Python 3.14 environment without bayesctr. Its modules must not import bayesctr,
the test helpers or other benchmark packages.

`benchmarks.common.baseline_process.run_baseline` calls the functions of the `*_tasks` modules.
Arguments and results are passed through files. Durations are measured inside those functions, so
they exclude starting the interpreter, importing a library and passing the arguments and results.
"""
