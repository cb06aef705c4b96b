"""Fill Numba's cache before the tests run, so that each test process need not compile kernels."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bayesctr
from bayesctr_service.warmup import compile_service_kernels
from bayesctr_trainer.online.warmup import compile_learner_kernels
from tests.support.data.datasets import create_all_field_kinds_log


def compile_online_kernels():
    """Compile the kernels of the service and the learner."""
    compile_service_kernels()
    compile_learner_kernels()


def compile_training_kernels():
    """Compile the CSV reader and the kernels of the sfm, ftrl and ffm presets, by training."""
    with tempfile.TemporaryDirectory() as directory:
        csv_path = Path(directory, "log.csv")
        create_all_field_kinds_log(3000).select("click", "ad", "site").write_csv(csv_path)
        for preset in ("sfm", "ftrl", "ffm"):
            bayesctr.train(csv_path, preset=preset, sweeps=4, progress=False)


def main():
    """Compile the online kernels and the training kernels in two parallel processes."""
    with ProcessPoolExecutor(max_workers=2) as pool:
        futures = [pool.submit(compile_online_kernels), pool.submit(compile_training_kernels)]
        for future in futures:
            future.result()


if __name__ == "__main__":
    main()
