"""Unit tests of `bayesctr_trainer.evaluation`."""
