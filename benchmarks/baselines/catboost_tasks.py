"""Train CatBoost with its default settings, which encode categorical columns natively."""

from time import perf_counter

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier


def train_and_predict(train_path, test_path, output_path, label_column, categorical_columns):
    """Train a model, and save its click probability for each test row.

    Args:
        train_path: Parquet file of the training rows.
        test_path: Parquet file of the test rows, with the same columns.
        output_path: `.npy` file to write, shape (test_row_count,).
        label_column: Name of the column of 0/1 labels.
        categorical_columns: Names of the string columns.

    Returns:
        The training time in seconds. It excludes file reading and prediction.
    """
    train_features = pd.read_parquet(train_path)
    train_labels = train_features.pop(label_column).to_numpy()
    test_features = pd.read_parquet(test_path).drop(columns=label_column)

    start_time = perf_counter()
    classifier = CatBoostClassifier(
        verbose=0, allow_writing_files=False, cat_features=categorical_columns
    )
    classifier.fit(train_features, train_labels)
    training_seconds = perf_counter() - start_time

    np.save(output_path, classifier.predict_proba(test_features)[:, 1])
    return training_seconds
