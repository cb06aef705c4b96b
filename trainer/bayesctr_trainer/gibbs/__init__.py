"""Sample the posterior of a factorization machine with a blocked Gibbs sampler.

Start with `chain.Chain.run_sweep`, which lists the steps of a sweep. Equation numbers refer to
Pan et al., *Sparse Factorization Machines for Click-through Rate Prediction*. The glossary in
`bayesctr_model/__init__.py` defines the symbols of the formulas.

One sweep:

    likelihoods            Samples each row's precision omega.
    sufficient_statistics  Sums each level's Hessian A and gradient g over its rows.
    conditionals           Samples each level's parameters theta from A and g.
    priors, paper_priors   Sample the prior scales rho and the other hyperparameters.

A training run:

    runner, diagnostics    Run the chains until they converge or reach their maximum length.
    checkpoints, snapshots, job_directory
                           Store the draws, and the state from which to resume.
    draws, pruning, posterior_builder
                           Convert the draws into the arrays of a model file.
"""
