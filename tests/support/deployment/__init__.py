"""Helpers that render, install and run the Helm chart."""
