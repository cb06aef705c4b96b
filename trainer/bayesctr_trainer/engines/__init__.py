"""Provide the engines that run the training pipeline, in this process or on Spark."""
