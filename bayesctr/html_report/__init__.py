"""Render the HTML report of `evaluate --report` with Matplotlib and Jinja."""
