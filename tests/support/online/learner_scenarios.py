"""Generate labeled feedback, and summarize its results, for the tests of the online learner."""

import numpy as np

from bayesctr_featurestore.datasets.dataset import Dataset
from tests.support.online.feedback_harness import create_impression


def create_labeled_impressions(first_id, impression_count, click_rate=0.5, **features):
    """Return impression events with consecutive IDs and random labels.

    Args:
        first_id: ID of the first impression, which is also the random seed.
        impression_count: Number of impressions.
        click_rate: Probability that an impression is labeled as clicked.
        **features: Feature values of every impression.
    """
    rng = np.random.default_rng(first_id)
    return [
        create_impression(first_id + index, bool(rng.random() < click_rate), **features)
        for index in range(impression_count)
    ]


def get_learned_counts(status):
    """Return `(learned_impressions, learned_clicks)` of `status`, a `FeedbackStatus`."""
    return status.learned_impressions, status.learned_clicks


def count_training_rows(source, read_options=None):
    """Return the number of rows that training reads.

    Args:
        source: Path or URI of an archive or a click log.
        read_options: `ReadOptions` of the dataset, if any.
    """
    return sum(len(batch) for batch in Dataset(source, read_options).read_batches())
