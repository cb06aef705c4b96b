"""Encode raw values as the model's sparse features, identically in training and serving.

A request passes through these modules in order:

    json_flattener     JSON -> `TextValues`, one UTF-8 string (a "text") per value
    encoder            `TextValues` -> `SparseFeatures`, one entry per value
    derived_features   adds crosses, time parts, table joins and aggregate features
    vocabulary         (field, key) -> level id, the index of the value's parameters

Files and data frames skip `json_flattener`, because they are already in columns. The glossary
in `bayesctr_model` defines field, key, entry and level. An entry has a 64-bit key, which identifies
the raw value, and a feature value x, which multiplies the parameters of the value's level.

Most functions are Numba kernels. They return an error code instead of raising, and a Python
wrapper turns the code into an exception that names the row and the field.
"""
