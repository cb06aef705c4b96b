"""Find and parse the files of a click log, and write data frames to files.

The input formats are CSV, TSV, JSON Lines, libFM, libffm and Parquet.
"""
