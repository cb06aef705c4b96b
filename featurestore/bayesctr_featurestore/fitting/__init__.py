"""Fit what the encoding learns from the training data: levels, bins and aggregate features.

All operations work on rows that are partitioned across the processes of a `Communicator`.
"""
