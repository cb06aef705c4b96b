"""Test the list of presets, and the options that each accepts."""

import pytest

import bayesctr
from bayesctr_trainer.presets.registry import PRESETS, SPARK_PRESET_NAMES


def test_registry_lists_the_documented_presets():
    assert tuple(PRESETS) == ("sfm", "best", "sfm-paper", "bfm", "fm", "ffm", "ftrl")
    assert SPARK_PRESET_NAMES == ("sfm", "sfm-paper", "bfm", "fm")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"preset": "deep"}, "expected one of sfm, best"),
        ({"preset": "ftrl", "rank": 4}, "no factors"),
        ({"paper_a": 3}, "applies only to the preset sfm-paper"),
        ({"preset": "sfm-paper", "paper_a": 0}, "paper_a is 0"),
        ({"preset": "best", "engine": "spark"}, "one machine only"),
    ],
)
def test_train_rejects_unknown_preset_or_invalid_option(options, expected_message, click_log):
    with pytest.raises(ValueError, match=expected_message):
        bayesctr.train(click_log, **options)
