"""Reproduce the experiments in section IV of Pan et al.

That paper is *Sparse Factorization Machines for Click-through Rate Prediction*.

The experiments run on samples of public click logs and on simulated click logs. They compare the
sparse (SFM), Bayesian (BFM) and L2-regularized (FM) factorization machines.
"""
