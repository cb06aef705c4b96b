"""Find the archive that the online learner writes to."""

import msgspec

from bayesctr_common.errors import InputError
from bayesctr_common.redaction import strip_uri_secrets
from bayesctr_featurestore.archive.storage import Archive
from bayesctr_featurestore.online_store.learner_state import LearnerStateStore
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_trainer.online.click_joiner import JoinState


def find_learner_archive(store: RedisStore, configured_uri: str) -> Archive:
    """Open the archive that contains the last file that the learner committed.

    The validation gate compares a new model with the live version on the newest archived rows. In
    an archive without recent rows, the gate would accept the model without evaluating it.

    Args:
        store: The Redis namespace of the learner.
        configured_uri: The directory or URI to try first. If the file is not there, and the learner
            recorded an absolute local path as its archive, that path is tried next.

    Returns:
        The archive. It is the one at `configured_uri` if the learner has committed no file yet.

    Raises:
        InputError: If neither location contains the file.
    """
    state_json = LearnerStateStore(store).get_join_state()
    state = msgspec.json.decode(state_json or "{}", type=JoinState)
    last_file = state.last_committed_file
    if last_file is None:
        return Archive(configured_uri)

    search_uris = [configured_uri]
    # The learner records an object store's URI without credentials, so only a path is usable.
    if state.archive_uri.startswith("/"):
        search_uris.append(state.archive_uri)
    for uri in search_uris:
        archive = Archive(uri)
        if archive.has_file(last_file):
            return archive
    raise InputError(
        f"The validation gate needs the learner's archive, and {strip_uri_secrets(configured_uri)} "
        f"does not contain its last file, {last_file.file.relative_path}. Set BAYESCTR_ARCHIVE to "
        f"{state.archive_uri or 'the location of that archive'}, or publish with --force."
    )
