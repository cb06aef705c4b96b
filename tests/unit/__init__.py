"""Fast tests without sockets or subprocesses. The directories mirror the source packages."""
