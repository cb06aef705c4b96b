"""Implement the routes of the HTTP API and generate its OpenAPI document."""
