"""Numba kernels that turn encoded features into predictions.

    factorization_machine   computes a logit for each row and posterior draw
    posterior_summary       reduces a row's draws to a prediction
    linear_link             converts the scores of a Gaussian-likelihood model to logits
    ensemble                for the `best` preset, stacks the factorization machine, logistic
                            regression, `ffm` and `trees` into one logit offset per row
    ffm                     scores a field-aware factorization machine
    trees                   scores gradient-boosted trees
    target_statistics       computes the features of the trees

The kernels do not check bounds. `Model` validates the arrays once, when it is constructed.
"""
