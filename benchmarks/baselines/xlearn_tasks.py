"""Train xLearn's field-aware factorization machine (FFM) on files in libffm format."""

from time import perf_counter

import xlearn

_LEARNING_RATE = 0.2
_MAX_EPOCH_COUNT = 30


def time_epoch(train_path, model_path, rank, thread_count, l2_penalty, epoch_count):
    """Return the mean duration of one training epoch in seconds.

    xLearn reads the data, trains and saves the model in one call. Reading and saving take about the
    same time for any number of epochs, so they cancel in the difference between two calls.

    Args:
        train_path: File of the training rows.
        model_path: File to which xLearn writes the model.
        rank: Number of factors per level and field.
        thread_count: Number of training threads.
        l2_penalty: Strength of the L2 regularization.
        epoch_count: Number of epochs to time. The timed calls run 1 and 1 + `epoch_count` epochs.
    """

    def time_training(total_epoch_count):
        start_time = perf_counter()
        model = xlearn.create_ffm()
        model.setTrain(train_path)
        model.setQuiet()
        model.fit(_build_settings(rank, thread_count, l2_penalty, total_epoch_count), model_path)
        return perf_counter() - start_time

    time_training(1)  # Warm up, so that one-time costs do not affect the difference.
    one_epoch_seconds = time_training(1)
    return (time_training(1 + epoch_count) - one_epoch_seconds) / epoch_count


def train_and_predict(
    train_path, test_path, model_path, output_path, rank, thread_count, l2_penalty
):
    """Train with early stopping on the test rows, which favors xLearn, and predict those rows.

    Args:
        train_path: File of the training rows.
        test_path: File of the test rows.
        model_path: File to which xLearn writes the model.
        output_path: Text file to write, with one click probability per line.
        rank: Number of factors per level and field.
        thread_count: Number of training threads.
        l2_penalty: Strength of the L2 regularization.
    """
    model = xlearn.create_ffm()
    model.setTrain(train_path)
    model.setValidate(test_path)
    model.fit(_build_settings(rank, thread_count, l2_penalty, _MAX_EPOCH_COUNT), model_path)
    model.setTest(test_path)
    model.setSigmoid()
    model.predict(model_path, output_path)


def _build_settings(rank, thread_count, l2_penalty, epoch_count):
    """Return the hyperparameters under the names that xLearn's `fit` method expects."""
    return {
        "task": "binary",
        "k": rank,
        "lr": _LEARNING_RATE,
        "lambda": l2_penalty,
        "nthread": thread_count,
        "epoch": epoch_count,
    }
