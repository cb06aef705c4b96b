"""Evaluate and compare predictions on a labeled dataset: overall, by field value and over time.

`dataset_scoring.score_dataset` runs each predictor on the same rows, and
`comparison.compare_predictors` computes their metrics and the confidence intervals of the
differences. `validation_gate` decides whether a new model may replace the live version.

A *predictor* is a model or a column of existing predictions. A *slice* is the set of rows that have
one value, or one range of values, of a field. The *pooled slice* has the rows that are in no other
slice. A *source row* is a row as it occurs in the click log, which may represent many impressions.
"""
