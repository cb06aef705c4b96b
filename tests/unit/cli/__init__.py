"""Unit tests of the command definitions. They start no process."""
