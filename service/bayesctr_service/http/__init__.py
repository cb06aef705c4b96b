"""Provide the routes with authentication, request parsing, load shedding and serialization."""
