"""The trained click model: its parameters, its scoring kernels and its file format.

The default model is the Sparse Factorization Machine (SFM) of Pan et al., *Sparse Factorization
Machines for Click-through Rate Prediction*, with a logistic link. For row i with levels j and l:

    s_i = w0 + sum_j w_j x_ij + sum_{j<l} <v_j, v_l> x_ij x_il
    click_i ~ Bernoulli(sigmoid(s_i))

Start with `model.Model`. The package `bayesctr_trainer` fits the parameters.

Glossary of the data
--------------------
    row         One impression in a dataset, or one candidate ad in a request.
    context     The values that the candidates of a request share. Its row index is -1.
    field       One feature in the spec, such as `site` or `ad`.
    key         The 64-bit encoding of one value of a field.
    entry       One (row, field, key, feature value x) item of a sparse feature matrix.
    level       One value of one field that has its own parameters, such as site = "a.com": a column
                of the one-hot matrix, or a row of an embedding table. A bin of a number is a level
                too. Pan et al. call it a feature.
    level id    A level's index among all levels of the model.
    fallback    A level for values that have no level of their own. Each field has two: one for its
                rare and unseen values, and one for its missing value.

Glossary of the sampler
-----------------------
    sweep       One iteration of the Gibbs sampler, which resamples every parameter once.
    chain       One sequence of sweeps. Its first sweeps, the warm-up, are discarded.
    draw        The values of all parameters after one sweep: one sample from the posterior. A model
                stores 32 draws by default. The mean of their click probabilities is the prediction,
                and the variation between them is its uncertainty.
    block       A set of levels of which no two occur in the same row, such as the levels of a
                single-valued field. The sampler updates the levels of a block in parallel.
    rank        The length of a level's factor vector.
    coordinate  One of a level's rank + 1 parameters. Coordinate 0 is its weight.
    correction  A delta that online learning adds to a parameter, separately in each draw.

Symbols
-------
Docstrings use the symbols in the first column, which follow Pan et al. where possible. Code uses
the names in the second column.

    w0      bias          The global intercept.
    w       weight        A level's linear coefficient.
    v       factors       A level's embedding, of length rank.
    theta   parameters    A level's (w, v).
    x       values        An entry's feature value, which is 1 for a single category.
    s       scores        A row's logit.
    q       factor_sums   A row's factor sum, sum_j v_j x_ij.
    h       derivative    The partial derivative of s with respect to one coordinate.
    omega   precisions    A row's Polya-Gamma variable, given which the likelihood is Gaussian in s.
    kappa   targets       n (click - 1/2), for a row that represents n impressions.
    A       hessian       The negated Hessian of the log-likelihood in a level's theta, given omega.
    g       gradient      The gradient of that log-likelihood.
    mu      means         The means of a block's prior, one for each coordinate.
    rho     scales        The scales of a block's Laplace prior, one for each coordinate.
    phi     variances     The mixing variable, given which the Laplace prior is Gaussian.

A and g together are a level's sufficient `statistics`, which are unrelated to the aggregate
features in `Model.statistics`. With a Gaussian likelihood, omega is replaced by `noise_precision`,
which is alpha in Pan et al.
"""
