"""Start and supervise the long-running processes: the HTTP server and the online learner."""
