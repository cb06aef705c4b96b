"""Test the service's components in one process, without sockets."""
