"""Infer a feature spec from a sample of a click log, and attach entity tables to it."""
