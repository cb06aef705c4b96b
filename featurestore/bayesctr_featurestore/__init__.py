"""Read click logs, encode values as features, and store models and feedback.

    spec            The TOML document that declares the label and the fields.
    spec_inference  Infers a spec from a click log.
    formats         Parses CSV, JSON Lines, libFM, libffm and Parquet files into batches of rows.
    batches         Extracts labels, timestamps and features from a batch of rows.
    datasets        Reads a whole click log as a stream of batches.
    encoding        Converts raw values to the model's sparse features.
    fitting         Fits the levels, bins and aggregate features to the training data.
    events          The schema and the encoding of feedback events.
    archive         The Parquet files of impressions that the online learner has labeled.
    online_store    The state in Redis, including the model registry.
    redis_client    Connections to Redis, and the embedded server.

A value is encoded by the same steps whether it comes from a file, a data frame or a request:

    value -> UTF-8 text -> 64-bit key -> level id (the index of the value's model parameters)
"""
