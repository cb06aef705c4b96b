"""Run the online learner, which updates the live model from feedback events.

`leader_election` runs a `Learner` while this process holds the lease, a lock with a timeout in
Redis. Each step (iteration) of the learner has four stages:

1. `click_joiner` reads the feedback stream, and labels each impression as clicked or not clicked.
2. `archive_buffer` collects the labeled rows, and writes them to the archive.
3. `model_updater` trains the model's corrections (its online parameter deltas) on those rows, with
   the FTRL-Proximal kernel in `ftrl`.
4. `learner` commits all results to Redis atomically.

`bayesctr_featurestore.online_store` defines the terms stream offset, join offset and watermark.
"""
