"""Train and evaluate models, predict in batches, simulate click logs, and learn online."""
