"""Simulated and public click logs, and models that need no training."""
