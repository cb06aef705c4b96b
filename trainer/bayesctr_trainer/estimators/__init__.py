"""Train the models that give a point estimate instead of a posterior distribution.

These are logistic regression, the field-aware factorization machine and gradient-boosted trees,
with the early stopping that tunes the last two, and the stacking that combines all three and the
Sparse Factorization Machine into an ensemble.
"""
