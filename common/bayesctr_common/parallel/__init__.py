"""Run kernels on several threads of one process."""
