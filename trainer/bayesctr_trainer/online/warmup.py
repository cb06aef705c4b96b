"""Compile the learner's Numba kernels at startup, so a standby learner can take over quickly."""

import numpy as np
import polars as pl
from msgspec import Raw

from bayesctr_featurestore.archive_columns import ID_HASH_COLUMN, LABEL_COLUMN, LATE_CLICK_COLUMN
from bayesctr_featurestore.events import PENDING_IMPRESSION, Event, EventEncoder
from bayesctr_featurestore.online_store.feedback_stream import StreamEntry
from bayesctr_model.model import create_placeholder_model
from bayesctr_trainer.online.deduplication import DeduplicationTable
from bayesctr_trainer.online.event_decoder import DecodedEvents
from bayesctr_trainer.online.ftrl import FtrlOptions
from bayesctr_trainer.online.model_updater import ModelUpdater


def compile_learner_kernels() -> None:
    """Compile the learner's kernels, or load them from the cache, by running them on dummy data."""
    # The deduplication kernels.
    id_hashes = np.ones(1, np.uint64)
    table = DeduplicationTable()
    table.record_events(
        id_hashes,
        kinds=np.array([PENDING_IMPRESSION], np.uint8),
        stream_offsets=np.ones(1, np.int64),
        read_cursor=0,
        release_cursor=0,
        retention_cutoff=0,
    )
    table.import_states(table.export_states(id_hashes), retention_cutoff=0)

    # The event encoding and decoding kernels. The placeholder model has the field "price".
    model = create_placeholder_model()
    event = Event(type="impression", id="1", features=Raw(b'{"price": 1}'))
    batch = EventEncoder(model.spec, extra_fields=[]).encode_batch([event])
    entry = StreamEntry(stream_offset=1, headers=batch.headers, body=batch.body)
    DecodedEvents([entry], retention_microseconds=1).to_archive_rows(event_mask=np.ones(1, bool))

    # The FTRL kernel.
    rows = pl.DataFrame(
        {LABEL_COLUMN: [1], LATE_CLICK_COLUMN: [False], ID_HASH_COLUMN: id_hashes, "price": ["1"]}
    )
    updater = ModelUpdater(version=0, model=model, published_at_microseconds=0, ftrl=FtrlOptions())
    updater.learn_rows(rows)
