"""Store the impressions that the online learner has labeled as Parquet files, and query them.

`bayesctr_featurestore.archive_columns` describes the columns, including the stream offset and the
join offset.
"""
