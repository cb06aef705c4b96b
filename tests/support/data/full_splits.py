"""Train and evaluate on the complete public train/test splits of Avazu, Criteo and iPinYou."""

from time import perf_counter

import bayesctr

FULL_SPLITS = {
    "Avazu_x4": ("avazu", "train.csv", "test.csv"),
    "Criteo_x4": ("criteo", "train.csv", "test.csv"),
    "ipinyou/*": ("ipinyou", "train.log.txt", "test.log.txt"),
}
"""The built-in spec, training file and test file of each split, keyed by directory glob pattern.

Avazu_x4 and Criteo_x4 are from BARS, an open benchmark for CTR prediction. As in its published
results, the validation files are not used for training.
"""


def evaluate_full_splits(data_directory, preset):
    """Train and evaluate one model on each split in `FULL_SPLITS`.

    Args:
        data_directory: Directory that holds the splits.
        preset: Name of the preset to train.

    Yields:
        Table rows as tuples of strings: the header, and then one row for each split. The column
        "Constant" is the test log-loss of a constant prediction, and the column named after
        `preset` is the model's. If a split's training file is missing, its row reports that.
    """
    header = ("Split", "Training rows", "Test rows", "Constant", f"`{preset}`", "AUC", "Minutes")
    yield header
    for pattern, (spec_name, train_file, test_file) in FULL_SPLITS.items():
        train_paths = sorted(data_directory.glob(f"{pattern}/{train_file}"))
        if not train_paths:
            message = f"Not run: {data_directory / pattern / train_file} does not exist"
            yield pattern, message, *[""] * (len(header) - 2)
        for train_path in train_paths:
            start_time = perf_counter()
            model = bayesctr.train(train_path, spec=spec_name, preset=preset)
            training_minutes = (perf_counter() - start_time) / 60
            metrics = model.evaluate(train_path.parent / test_file)
            yield (
                str(train_path.parent.relative_to(data_directory)),
                f"{model.training['rows']:,}",
                f"{metrics['rows']:,}",
                f"{metrics['baseline_logloss']:.4f}",
                f"{metrics['logloss']:.4f}",
                f"{metrics['auc']:.4f}",
                f"{training_minutes:.1f}",
            )
