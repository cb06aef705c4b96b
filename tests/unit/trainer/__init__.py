"""Test the modules of `bayesctr_trainer` in isolation."""
