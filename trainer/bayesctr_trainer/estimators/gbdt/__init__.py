"""Train gradient-boosted decision trees (GBDT).

The trees' main inputs are target statistics: the impression count and click rate of each value, and
of selected combinations of values. `target_encoding` computes the inputs, `cross_selection` selects
the combinations, and `boosting` grows the trees.
"""
