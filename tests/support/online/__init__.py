"""Test helpers that send feedback events and run the online learner."""
