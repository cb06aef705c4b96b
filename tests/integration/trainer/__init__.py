"""Test `bayesctr_trainer` together with the other packages, Redis and Spark."""
