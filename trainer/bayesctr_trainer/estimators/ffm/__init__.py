"""Train the field-aware factorization machine (FFM).

In an FFM, each level has a separate factor vector for its interactions with each field.
"""
