"""Hold rows of a click log as Arrow batches, and extract labels, timestamps and features."""
