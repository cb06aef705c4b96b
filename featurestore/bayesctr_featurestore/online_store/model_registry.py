"""Publish, list, load and roll back model versions in Redis.

The registry treats a model as opaque bytes. A publisher uploads them in chunks with an expiry time,
then registers the version in one atomic script. Readers therefore never see a partial model, and
the chunks of a publisher that crashed expire.

The target version is the one that was last published or rolled back to, and the live version is the
one that the replicas serve. While a learner holds the lease, publishing changes only the target
version. The learner replays recent feedback into that version, and then makes it the live version.
"""

import hashlib
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from bayesctr_common.errors import InputError, ModelRejectedError, quote_value
from bayesctr_common.timestamps import MICROSECONDS_PER_SECOND
from bayesctr_featurestore.online_store import registry_scripts
from bayesctr_featurestore.online_store.key_names import RedisKey
from bayesctr_featurestore.redis_client.client import (
    KEY_FORMAT_VERSION,
    RedisStore,
    RedisUnavailableError,
)

RETAINED_VERSION_COUNT = 5
"""The number of stored versions above which publishing deletes the oldest ones.

Publishing also deletes every earlier rejected version, and never deletes the live version.
"""
CATCH_UP_TIMEOUT_SECONDS = 60
"""The maximum time to wait for the learner to make the target version live."""
CHUNK_BYTES = 1 << 20
"""The maximum size of a model chunk. It is small, so that a transfer blocks Redis only briefly."""

_UPLOAD_TTL_SECONDS = 3600
_CATCH_UP_POLL_SECONDS = 0.05

VersionState = Literal["live", "wanted", "refused", "kept"]
"""The public name of a version's state.

"wanted" is the target version until it is live, "refused" is a version that the validation gate
rejected, and "kept" is any other stored version that is not live.
"""


class VersionRecord(msgspec.Struct, frozen=True):
    """The stored metadata of one model version.

    Attributes:
        upload_id: The random ID in the keys of the model's chunks.
        size_bytes: The size of the model file.
        chunk_count: The number of chunks.
        sha256: The hexadecimal SHA-256 digest of the model file.
        published_at: The publication time in seconds since 1970, by Redis's clock.
        note: A description of the model for users.
        previous_version: The target version when this version was published, or when a forced
            rollback accepted it. It is None if there was no target version.
        gate_summary: The result of the validation gate, in one or two sentences.
        is_rejected: Whether the validation gate prevented this version from becoming live.
    """

    upload_id: str = msgspec.field(name="upload")
    size_bytes: int = msgspec.field(name="size")
    chunk_count: int = msgspec.field(name="chunks")
    sha256: str = msgspec.field(name="sha256")
    published_at: float = msgspec.field(name="published_at")
    note: str = msgspec.field(name="note")
    previous_version: int | None = msgspec.field(name="replaces")
    gate_summary: str = msgspec.field(name="verdict", default="")
    is_rejected: bool = msgspec.field(name="is_refused", default=False)

    def list_chunk_keys(self) -> list[str]:
        """Return the key names of the model's chunks in order, without the namespace prefix."""
        return [f"chunk:{self.upload_id}:{index}" for index in range(self.chunk_count)]


class VersionListing(NamedTuple):
    """A consistent snapshot of the registry.

    Attributes:
        records: The record of each stored version, in ascending order of version.
        target_version: The version that was last published or rolled back to, if any.
        live_version: The version that the replicas serve, if any.
    """

    records: dict[int, VersionRecord]
    target_version: int | None
    live_version: int | None

    def get_state(self, version: int) -> VersionState:
        """Return the state of `version`, which must be a key of `records`."""
        if version == self.live_version:
            return "live"
        if version == self.target_version:
            return "wanted"
        return "refused" if self.records[version].is_rejected else "kept"

    @property
    def rejected_latest_version(self) -> int | None:
        """The newest version if the validation gate rejected it, otherwise None."""
        latest_version = max(self.records, default=None)
        if latest_version and self.records[latest_version].is_rejected:
            return latest_version
        return None


class ModelRegistry:
    """The model versions of one Redis namespace.

    Attributes:
        store: The Redis namespace.
    """

    def __init__(self, store: RedisStore) -> None:
        """Access the registry in the Redis namespace `store`."""
        self.store = store

    def list_versions(self) -> VersionListing:
        """Read all version records, the target version and the live version atomically.

        Raises:
            InputError: If the stored data is corrupt or has an unsupported format version.
        """
        (format_version, target_version, live_version), hash_items = self.store.run_script(
            registry_scripts.LIST_VERSIONS_SCRIPT
        )
        if format_version not in (None, str(KEY_FORMAT_VERSION).encode()):
            raise InputError(
                f"Redis holds models in format {quote_value(format_version.decode())}. "
                "Upgrade bayesctr."
            )
        try:
            records = {
                int(version): msgspec.json.decode(record_json, type=VersionRecord)
                for version, record_json in batched(hash_items, 2, strict=True)
            }
            return VersionListing(
                records=dict(sorted(records.items())),
                target_version=int(target_version) if target_version else None,
                live_version=int(live_version) if live_version else None,
            )
        except ValueError as error:
            raise InputError(
                f"The keys under {self.store.key_prefix} in Redis are corrupt: {error}. "
                "Delete them, or set another BAYESCTR_NAMESPACE."
            ) from error

    def publish_model(
        self, data: bytes | memoryview, note: str, gate_summary: str = "", is_rejected: bool = False
    ) -> int:
        """Store a model as a new version, and delete the versions that exceed the retention limit.

        Args:
            data: The contents of the model file.
            note: A description of the model for users.
            gate_summary: The result of the validation gate.
            is_rejected: Whether the validation gate rejected the model. If false, the new version
                becomes the target version.

        Returns:
            The number of the new version.

        Raises:
            RedisUnavailableError: If Redis fails, or evicts a chunk during the upload.
        """
        listing = self.list_versions()
        # The learner compares the publication time with join offsets, which use Redis's clock.
        with self.store.open_client() as client:
            seconds, microseconds = client.time()
        record = VersionRecord(
            upload_id=secrets.token_hex(8),
            size_bytes=len(data),
            chunk_count=math.ceil(len(data) / CHUNK_BYTES),
            sha256=compute_sha256(data),
            published_at=seconds + microseconds / MICROSECONDS_PER_SECOND,
            note=note,
            previous_version=listing.target_version,
            gate_summary=gate_summary,
            is_rejected=is_rejected,
        )
        self._upload_chunks(record, memoryview(data))
        version = self.store.run_script(
            registry_scripts.PUBLISH_SCRIPT,
            msgspec.json.encode(record),
            KEY_FORMAT_VERSION,
            _UPLOAD_TTL_SECONDS,
            int(is_rejected),
            extra_keys=[f"receipt:{record.upload_id}", *record.list_chunk_keys()],
        )
        if version is None:
            raise RedisUnavailableError(
                "Redis evicted part of the model during the upload, so nothing was published. "
                "Set its maxmemory-policy to noeviction, and try again."
            )
        self._delete_old_versions(listing)
        return int(version)

    def load_model[Model](
        self, version: int, record: VersionRecord, decode: Callable[[NDArray[np.uint8], str], Model]
    ) -> Model:
        """Download a version and deserialize it.

        Args:
            version: The version, for error messages.
            record: The version's record from `list_versions`.
            decode: A function that takes the file's bytes and a name for error messages, and
                returns the model.

        Returns:
            The result of `decode`.
        """
        return decode(self.download_model(version, record), f"Version {version}")

    def download_model(self, version: int, record: VersionRecord) -> NDArray[np.uint8]:
        """Download a version's model file and verify its checksum.

        The chunks are read one at a time, so that a download in a service replica holds the GIL
        only briefly and does not delay requests.

        Args:
            version: The version, for error messages.
            record: The version's record from `list_versions`.

        Returns:
            The contents of the model file.

        Raises:
            InputError: If the checksum does not match, for example because a chunk is missing.
        """
        data = np.empty(record.size_bytes, np.uint8)
        offset = 0
        with self.store.open_client() as client:
            for key in self.store.build_keys(*record.list_chunk_keys()):
                # A missing or oversized chunk is reported below, as a checksum mismatch.
                chunk = np.frombuffer(client.get(key) or b"", np.uint8)[: len(data) - offset]
                data[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
        if compute_sha256(data.data) != record.sha256:
            raise InputError(f"Version {version} in Redis fails its checksum. Publish it again.")
        return data

    def roll_back(self, version: int | None, frozen: bool = False, force: bool = False) -> int:
        """Make a stored version the target version.

        Args:
            version: The version, or None for the one that the current target version replaced.
            frozen: Whether to make the version live immediately, without online corrections, and
                to pause learning.
            force: Whether to accept a version that the validation gate rejected.

        Returns:
            The new target version.

        Raises:
            InputError: If the version does not exist or is corrupt, or if `version` is None and
                there is no earlier version.
            ModelRejectedError: If the validation gate rejected the version and `force` is false.
        """
        records, target_version, _ = self.list_versions()
        versions_hint = f"Stored versions: {', '.join(map(str, records)) or 'none'}."
        if version is None and target_version in records:
            version = records[target_version].previous_version
        if version is None:
            raise InputError(f"There is no earlier version to roll back to. {versions_hint}")
        if version not in records:
            raise InputError(f"There is no version {version}. {versions_hint}")
        record = records[version]
        self.download_model(version, record)  # This raises if the stored model is corrupt.

        if record.is_rejected:
            if not force:
                raise ModelRejectedError(
                    f"The validation gate rejected version {version}. {record.gate_summary} "
                    "To use it anyway, add --force."
                )
            record = msgspec.structs.replace(
                record,
                previous_version=target_version,
                gate_summary=f"Forced past the gate. {record.gate_summary}",
                is_rejected=False,
            )
        version_exists = self.store.run_script(
            registry_scripts.ROLL_BACK_SCRIPT, version, msgspec.json.encode(record), int(frozen)
        )
        if not version_exists:
            raise InputError(f"Version {version} was deleted concurrently. See `bayesctr models`.")
        return version

    def wait_until_live(self) -> bool:
        """Wait up to `CATCH_UP_TIMEOUT_SECONDS` for the target version to become live.

        If no learner holds the lease any more, this method makes the version live itself.

        Returns:
            Whether the target version is live.
        """
        deadline = time.monotonic() + CATCH_UP_TIMEOUT_SECONDS
        while not self.store.run_script(registry_scripts.FINALIZE_SWITCH_SCRIPT):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_CATCH_UP_POLL_SECONDS)
        return True

    def is_startup_model(self, sha256: str) -> bool:
        """Return whether `sha256` is the digest last passed to `record_startup_model`."""
        with self.store.open_client() as client:
            stored_sha256 = client.get(self.store.build_key(RedisKey.STARTUP_CHECKSUM))
        return bool(stored_sha256 == sha256.encode())

    def record_startup_model(self, sha256: str) -> None:
        """Record the model file that was published at startup, so a restart does not republish it.

        Args:
            sha256: The hexadecimal SHA-256 digest of the file.
        """
        with self.store.open_client() as client:
            client.set(self.store.build_key(RedisKey.STARTUP_CHECKSUM), sha256)

    def _upload_chunks(self, record: VersionRecord, data: memoryview) -> None:
        """Write `data` to the chunk keys of `record` with a TTL, and delete them on failure."""
        keys = self.store.build_keys(*record.list_chunk_keys())
        try:
            with self.store.open_client() as client:
                for key, offset in zip(keys, range(0, len(data), CHUNK_BYTES), strict=True):
                    client.set(key, data[offset : offset + CHUNK_BYTES], ex=_UPLOAD_TTL_SECONDS)
        except RedisUnavailableError:
            with suppress(RedisUnavailableError), self.store.open_client() as client:
                client.unlink(*keys)
            raise

    def _delete_old_versions(self, listing: VersionListing) -> None:
        """Delete the oldest versions beyond `RETAINED_VERSION_COUNT`, and all rejected versions.

        `listing` is from before the new version was published, so the new version is not deleted.
        Neither are the target and live versions. Deleting the rejected versions prevents a series
        of rejections from displacing the accepted ones.
        """
        rejected_versions = []
        accepted_versions = []
        for version, record in listing.records.items():
            if record.is_rejected:
                rejected_versions.append(version)
            elif version != listing.target_version:
                accepted_versions.append(version)
        # The new version and the previous target version count toward the limit.
        retained_older_version_count = RETAINED_VERSION_COUNT - 2
        for version in rejected_versions + accepted_versions[:-retained_older_version_count]:
            self.store.run_script(
                registry_scripts.DELETE_VERSION_SCRIPT,
                version,
                extra_keys=listing.records[version].list_chunk_keys(),
            )


def compute_sha256(data: bytes | memoryview) -> str:
    """Return the SHA-256 digest of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()
