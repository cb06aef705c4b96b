"""Run work on background threads without delaying requests."""
