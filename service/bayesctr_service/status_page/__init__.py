"""Serve the status page at `/`: its static files, and its data from GET /overview."""
