"""Exchange and aggregate arrays among the processes that train one model together."""
