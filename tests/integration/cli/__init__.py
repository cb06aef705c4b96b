"""Integration tests of the command line, which run the commands as subprocesses."""
