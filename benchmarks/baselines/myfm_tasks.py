"""Train myFM, a Gibbs sampler for Bayesian factorization machines.

`benchmarks.common.design_matrix.DesignMatrix.save` writes the input files.
"""

from time import perf_counter

import myfm
import numpy as np
from scipy import sparse
from scipy.special import ndtr

# The return value of a myFM callback that neither stops the sampler nor sets a progress message.
_CONTINUE_SAMPLING_RESULT = (False, None)
_MIN_PROBABILITY = 1e-7


def time_sweeps(train_path, rank, sweep_count):
    """Return the duration in seconds of each sweep except the first, which includes the setup.

    Args:
        train_path: Design matrix file of the training rows.
        rank: Number of factors per level.
        sweep_count: Number of sweeps to run.
    """
    matrix, clicks, field_indices = _load_design_matrix(train_path)
    end_times = []

    def record_end_time(*_):
        end_times.append(perf_counter())
        return _CONTINUE_SAMPLING_RESULT

    myfm.MyFMClassifier(rank).fit(
        matrix,
        clicks,
        n_iter=sweep_count,
        n_kept_samples=1,
        grouping=field_indices,
        callback=record_end_time,
    )
    return np.diff(end_times).tolist()


def train_and_predict(train_path, test_path, output_path, rank, sweep_count, draw_count, prior):
    """Train a model, and save its posterior mean click probability for each test row.

    Args:
        train_path: Design matrix file of the training rows.
        test_path: Design matrix file of the test rows.
        output_path: `.npy` file to write, shape (test_row_count,).
        rank: Number of factors per level.
        sweep_count: Number of sweeps to run.
        draw_count: Number of draws to average, one from each of the last sweeps.
        prior: "default" for myFM's default prior, or "per_field" for one prior variance per field.
    """
    matrix, clicks, field_indices = _load_design_matrix(train_path)
    test_matrix, _, _ = _load_design_matrix(test_path)
    classifier, grouping = _create_classifier(rank, prior, field_indices)
    classifier.fit(matrix, clicks, n_iter=sweep_count, n_kept_samples=draw_count, grouping=grouping)
    np.save(output_path, _clip_probabilities(classifier.predict_proba(test_matrix)))


def trace_convergence(train_path, test_path, output_path, rank, sweep_counts, prior):
    """Run one chain, and save the predictions that stopping after each sweep count would give.

    Each sweep produces one draw. The prediction after n sweeps is the mean over those n draws,
    excluding the first quarter, which is the warm-up.

    Args:
        train_path: Design matrix file of the training rows.
        test_path: Design matrix file of the test rows.
        output_path: `.npy` file to write, shape (len(sweep_counts), test_row_count).
        rank: Number of factors per level.
        sweep_counts: Numbers of sweeps after which to predict.
        prior: "default" for myFM's default prior, or "per_field" for one prior variance per field.

    Returns:
        The training time in seconds up to each of `sweep_counts`. It excludes prediction.
    """
    matrix, clicks, field_indices = _load_design_matrix(train_path)
    test_matrix, _, _ = _load_design_matrix(test_path)
    draw_predictions = []
    sweep_seconds = []

    def record_sweep(_sweep_index, draw, *_):
        nonlocal start_time
        sweep_seconds.append(perf_counter() - start_time)
        # myFM's classifier uses the probit link, so the normal CDF `ndtr` gives the probability.
        # The empty list is myFM's relation blocks, which this benchmark does not use.
        draw_predictions.append(ndtr(draw.predict_score(test_matrix, [])))
        start_time = perf_counter()
        return _CONTINUE_SAMPLING_RESULT

    start_time = perf_counter()
    classifier, grouping = _create_classifier(rank, prior, field_indices)
    classifier.fit(
        matrix,
        clicks,
        n_iter=max(sweep_counts),
        n_kept_samples=1,
        grouping=grouping,
        callback=record_sweep,
    )
    predictions = [
        np.mean(draw_predictions[sweep_count // 4 : sweep_count], axis=0)
        for sweep_count in sweep_counts
    ]
    np.save(output_path, _clip_probabilities(predictions))
    return [sum(sweep_seconds[:sweep_count]) for sweep_count in sweep_counts]


def _load_design_matrix(path):
    """Return the CSR matrix, the label of each row and the field index of each column."""
    with np.load(path) as arrays:
        matrix = sparse.csr_matrix(
            (arrays["data"], arrays["indices"], arrays["indptr"]), shape=tuple(arrays["shape"])
        )
        return matrix, arrays["clicks"], arrays["field_indices"].tolist()


def _create_classifier(rank, prior, field_indices):
    """Return a classifier with the named prior, and the `grouping` argument of its `fit` method."""
    if prior == "default":
        return myfm.MyFMClassifier(rank), None
    if prior == "per_field":
        # `beta_0` is the rate parameter of the gamma prior on each field's precision.
        return myfm.MyFMClassifier(rank, beta_0=0.01, init_stdev=0.01), field_indices
    raise ValueError(f'prior is {prior!r}; expected "default" or "per_field".')


def _clip_probabilities(probabilities):
    """Clip `probabilities` away from 0 and 1, so that the log-loss is finite."""
    return np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
