"""Read the `BAYESCTR_*` environment variables, and open the Redis and archive that they name."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from bayesctr_common.errors import BayesctrError, InputError
from bayesctr_featurestore.redis_client.client import RedisStore
from bayesctr_featurestore.redis_client.embedded_server import run_embedded_redis
lazy from bayesctr_featurestore.archive.storage import Archive

ENV_PREFIX = "BAYESCTR_"


class Settings(BaseSettings):
    """Configuration from the environment. Each field's alias is the name of its variable.

    Attributes:
        redis_url: URL of Redis or its Sentinels. If unset, the commands share an embedded Redis.
        redis_password: Redis password, unescaped. A password in `redis_url` takes precedence.
        redis_sentinel_password: Password of the Sentinels.
        redis_timeout_seconds: Timeout for connecting to Redis, and for each command.
        data_dir: Directory for the embedded Redis's files and the default archive.
        namespace: Prefix of the Redis keys, which lets several models share one Redis.
        api_key: Comma-separated API keys that the service accepts.
        drain_seconds: Time for which the service keeps accepting requests after SIGTERM.
        join_window_seconds: Time that an impression waits for its click.
        retention_seconds: Time for which event ids are retained, to detect duplicates and to
            match late clicks.
        stream_max_bytes: Size of the feedback stream above which impressions are rejected.
        keep_fields: Comma-separated fields to archive in addition to those of the spec.
        archive: Directory or object-store URI of the archive. Default: `data_dir`/archive.
            See `resolve_archive_uri` for the default if several namespaces share `data_dir`.
        archive_retention_days: Age at which the learner deletes archive files. Default: never.
        max_new_levels: Maximum number of field values, unseen in training, for which the learner
            creates parameters.
        ftrl_alpha: Learning rate of FTRL-Proximal, the algorithm of the learner's online updates.
            For each `ftrl_*` setting, None selects the default in `FtrlOptions`.
        ftrl_beta: Smoothing term of the learning rate. A larger value reduces the first updates.
        ftrl_l1: L1 penalty on the online corrections (the parameter deltas that are learned).
        ftrl_l2: L2 penalty on the online corrections, in addition to the penalty that is derived
            from the posterior variance.
        ftrl_drift: Variance that is added to each weight's posterior variance, to allow for change
            since training.
        log_format: Format of the application log.
        model: Model file that `serve` serves without Redis, like its `--model` option.
        metrics_dir: Directory in which worker processes share their metric counters. With more
            than one worker, `serve` and `up` override it with a temporary directory.
    """

    model_config = SettingsConfigDict(env_ignore_empty=True, frozen=True)

    redis_url: SecretStr | None = Field(default=None, validation_alias="BAYESCTR_REDIS_URL")
    redis_password: SecretStr | None = Field(
        default=None, validation_alias="BAYESCTR_REDIS_PASSWORD"
    )
    redis_sentinel_password: SecretStr | None = Field(
        default=None, validation_alias="BAYESCTR_REDIS_SENTINEL_PASSWORD"
    )
    redis_timeout_seconds: float = Field(
        default=5, gt=0, le=3600, validation_alias="BAYESCTR_REDIS_TIMEOUT_SECONDS"
    )
    data_dir: Path = Field(default=Path(".bayesctr"), validation_alias="BAYESCTR_DATA_DIR")
    namespace: str = Field(
        default="default", pattern=r"^[\w.:-]{1,100}$", validation_alias="BAYESCTR_NAMESPACE"
    )
    api_key: SecretStr | None = Field(default=None, validation_alias="BAYESCTR_API_KEY")
    drain_seconds: int = Field(default=2, ge=0, le=3600, validation_alias="BAYESCTR_DRAIN_SECONDS")
    join_window_seconds: float = Field(
        default=300, ge=0, le=1e8, validation_alias="BAYESCTR_JOIN_WINDOW_SECONDS"
    )
    retention_seconds: float = Field(
        default=3600, gt=0, le=1e9, validation_alias="BAYESCTR_RETENTION_SECONDS"
    )
    stream_max_bytes: ByteSize = Field(
        default=ByteSize(10**9), gt=0, validation_alias="BAYESCTR_STREAM_MAX_BYTES"
    )
    keep_fields: str = Field(default="", validation_alias="BAYESCTR_KEEP_FIELDS")
    archive: str | None = Field(default=None, validation_alias="BAYESCTR_ARCHIVE")
    archive_retention_days: float | None = Field(
        default=None, gt=0, le=1e5, validation_alias="BAYESCTR_ARCHIVE_RETENTION_DAYS"
    )
    max_new_levels: int = Field(
        default=65_536, gt=0, le=10**7, validation_alias="BAYESCTR_MAX_NEW_LEVELS"
    )
    ftrl_alpha: float | None = Field(
        default=None, ge=1e-6, le=10, validation_alias="BAYESCTR_FTRL_ALPHA"
    )
    ftrl_beta: float | None = Field(
        default=None, ge=0, le=1e6, validation_alias="BAYESCTR_FTRL_BETA"
    )
    ftrl_l1: float | None = Field(default=None, ge=0, le=1e6, validation_alias="BAYESCTR_FTRL_L1")
    ftrl_l2: float | None = Field(default=None, ge=0, le=1e9, validation_alias="BAYESCTR_FTRL_L2")
    ftrl_drift: float | None = Field(
        default=None, ge=1e-9, le=100, validation_alias="BAYESCTR_FTRL_DRIFT"
    )
    log_format: Literal["text", "json"] = Field(
        default="text", validation_alias="BAYESCTR_LOG_FORMAT"
    )
    model: Path | None = Field(default=None, validation_alias="BAYESCTR_MODEL")
    metrics_dir: str | None = Field(default=None, validation_alias="BAYESCTR_METRICS_DIR")

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, value: SecretStr | None) -> SecretStr | None:
        """Reject a value such as ",", which would silently disable authentication."""
        if value and not split_comma_separated(value.get_secret_value()):
            raise ValueError("expected at least one API key")
        return value

    @property
    def api_keys(self) -> list[str]:
        """The individual keys in `api_key`. Empty if the service requires no key."""
        return split_comma_separated(self.api_key.get_secret_value() if self.api_key else "")

    @property
    def secret_values(self) -> list[str]:
        """The API keys, passwords and Redis URL, which must not appear in the application log."""
        secrets = [value for _name, value in self if isinstance(value, SecretStr)]
        return [*self.api_keys, *(secret.get_secret_value() for secret in secrets)]


def split_comma_separated(text: str) -> list[str]:
    """Split a comma-separated list, strip whitespace from the items and drop empty ones.

    >>> split_comma_separated("site, ad,")
    ['site', 'ad']

    Args:
        text: Value of a setting or an option.
    """
    return [item.strip() for item in text.split(",") if item.strip()]


def read_settings() -> Settings:
    """Read the settings from the environment.

    Raises:
        InputError: A variable has an invalid value. The message names the variable.
    """
    try:
        return Settings()
    except ValidationError as error:
        first_error = error.errors()[0]
        variable_name = first_error["loc"][0]
        raise InputError(f"{variable_name} is not valid: {first_error['msg']}.") from error


@contextmanager
def open_redis_url(settings: Settings) -> Iterator[str]:
    """Yield the configured Redis URL, or else run the embedded Redis and yield its URL.

    Args:
        settings: Source of the Redis URL and of the embedded Redis's data directory.
    """
    if settings.redis_url:
        yield settings.redis_url.get_secret_value()
    else:
        with run_embedded_redis(settings.data_dir) as url:
            yield url


@contextmanager
def open_store(settings: Settings) -> Iterator[RedisStore]:
    """Yield a store for the configured or the embedded Redis, and close it afterwards.

    Args:
        settings: Source of the Redis connection parameters.
    """
    with open_redis_url(settings) as url, closing(create_store(settings, url)) as store:
        yield store


def create_store(settings: Settings, url: str) -> RedisStore:
    """Create a store for the Redis at `url`. The caller must close it.

    Args:
        settings: Source of the namespace, the timeout and the passwords.
        url: URL of a running Redis, or of its Sentinels.
    """
    return RedisStore(
        url,
        settings.namespace,
        settings.redis_timeout_seconds,
        _get_secret_value(settings.redis_password),
        _get_secret_value(settings.redis_sentinel_password),
    )


def resolve_archive_uri(settings: Settings) -> str:
    """Return the absolute path or the URI of the archive for `settings.namespace`.

    An archive belongs to one namespace. If another namespace owns the default directory, this
    namespace gets the sibling directory `archive-NAMESPACE`.

    Args:
        settings: Source of the archive location, the data directory and the namespace.

    Raises:
        BayesctrError: `settings.archive` is set and belongs to another namespace.
    """
    uri = settings.archive or str(settings.data_dir / "archive")
    if "://" not in uri:
        uri = str(Path(uri).absolute())
    owner_namespace = Archive(uri).get_namespace()
    if owner_namespace in (None, settings.namespace):
        return uri
    if settings.archive:
        raise BayesctrError(
            f"The archive belongs to the namespace {owner_namespace}. "
            "Set BAYESCTR_ARCHIVE to a different location."
        )
    return f"{uri}-{settings.namespace}"


def _get_secret_value(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None
