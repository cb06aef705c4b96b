"""Read and write the state that the service and the online learner share in Redis.

The service appends feedback events to `feedback_stream`. The learner consumes them and commits its
results through `learner_state`. Service replicas load models from `model_registry`, and read the
learner's corrections with `update_subscriber`. `key_names` lists every Redis key.

Terms:
    stream offset   The position of an entry in the feedback stream: its arrival time in
                    microseconds since 1970 by Redis's clock, incremented if necessary to be unique.
    join offset     The time at which the learner labeled a group of impressions, in microseconds
                    since 1970.
    watermark       The join offset up to which a model version has processed impressions.
    corrections     The parameter deltas that a model version has learned online.
    live version    The model version that the replicas serve.
    target version  The version that was last published or rolled back to, unless the validation
                    gate rejected it. It becomes the live version when the learner has replayed the
                    recent feedback into it, or immediately if no learner is running.
"""
