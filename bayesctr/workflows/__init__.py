"""Multi-step operations behind the commands and the Python API.

A workflow returns its result or reports events to a `WorkflowListener`. It does not print.
"""
