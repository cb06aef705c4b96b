"""Implement the model types that `train --preset` selects. `registry` lists them.

Each preset has a function that takes a `PresetContext` and a rank, and returns a `FitResult`. The
modules use these abbreviations: SFM for the sparse factorization machine, FFM for the field-aware
factorization machine, and FTRL for logistic regression trained by follow-the-regularized-leader.
"""
