"""Train on a Spark cluster.

Training is one Spark barrier stage, a stage whose tasks all run concurrently. The tasks and the
driver all run `pipeline.fit_model`, and exchange arrays over their own TCP connections. Spark
pickles bayesctr's functions by name, so every executor must have the driver's bayesctr version.
"""
