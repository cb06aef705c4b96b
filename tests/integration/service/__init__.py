"""Test the service as a real server process, with Redis where needed."""
