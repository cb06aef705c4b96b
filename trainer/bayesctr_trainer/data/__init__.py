"""Convert a labeled dataset into the in-memory structures that the training algorithms read.

`preprocessing.encode_dataset` is the entry point. It produces a `TrainingSet`, which holds the
rows of one process, and `LevelMetadata`, which describes the levels of all processes.

Terms used in this package:

    level         One feature value that has parameters of its own, such as site_id = "abc".
    pooled level  A field's last level. In a single-valued field, values that occur once share it.
    level id      The index of a level among all levels of the model.
    block         A set of levels of which no two occur in the same row.
    level index   The index of a level within a block or a `CsrDataset`, on one process.
    entry         One occurrence of a level in a row, with its feature value x.
    local level   A level that occurs in the rows of this process.
    row weight    The number of impressions that a row represents.
    owner         The process that samples a level's parameters in distributed training.
    root          The process that collects the results and builds the model.
"""
