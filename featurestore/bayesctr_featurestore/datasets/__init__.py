"""Read a click log, from files or a data frame, as an ordered stream of batches."""
