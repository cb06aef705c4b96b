"""Default values that the command line and the Python API share."""

PRESET = "sfm"
"""Model type. "sfm" is the Sparse Factorization Machine."""
DRAW_COUNT = 32
"""Number of posterior draws that a model stores."""
SEED = 0
PAIR_COUNT = 10
"""Maximum number of field pairs that `inspect` lists."""
PRUNE_TOLERANCE = 0.0003
"""Log-loss that pruning may add, as a fraction of a constant prediction's log-loss."""
CHECKPOINT_SECONDS = 30.0
"""Minimum interval between training checkpoints."""
HOST = "127.0.0.1"
PORT = 8000
SIMULATED_CLICK_RATE = 0.05
"""Mean click rate of the traffic that `simulate` and `demo` generate."""
