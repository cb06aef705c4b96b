"""Define the commands that manage models in Redis: `table`, `publish`, `models` and `rollback`."""

from typing import Annotated

from typer import Argument, Option

from bayesctr.cli.parameters import ForceOption, ModelArgument, parse_table_argument
lazy from bayesctr.formatting.terminal import format_count
lazy from bayesctr.formatting.version_table import format_version_table
lazy from bayesctr.listeners import ConsoleListener
lazy from bayesctr.settings import open_store, read_settings
lazy from bayesctr.workflows.publishing import open_publisher
lazy from bayesctr_featurestore.online_store.model_registry import ModelRegistry


def update_table(
    table_argument: Annotated[
        str,
        Argument(
            metavar="[KEY=]FILE",
            help="File with the new and changed rows. KEY names the table's key column, which by "
            "default is detected from the file's columns.",
        ),
    ],
    replace: Annotated[
        bool, Option("--replace", help="Discard the rows of earlier updates to this table.")
    ] = False,
) -> None:
    """Update the rows of an entity table in Redis.

    An entity table holds attributes that are joined by key, such as the brand of each ad. The
    service and the learner use the new rows without retraining.
    """
    key_column, path = parse_table_argument(table_argument)
    with open_publisher(read_settings()) as publisher:
        result = publisher.update_table(key_column, path, replace)
        print(
            f"Wrote {format_count(result.row_count, 'row')} into the table of {result.key_column}"
        )


def publish_model(model_path: ModelArgument, force: ForceOption = False) -> None:
    """Publish a model file to Redis as the live version.

    The validation gate first compares the new model with the live model on recent archived
    feedback. If the gate rejects the new model, the live model is unchanged and the exit status is
    3.
    """
    with open_publisher(read_settings(), force, ConsoleListener()) as publisher:
        publisher.publish_file(model_path)


def list_versions() -> None:
    """List the model versions in Redis."""
    with open_store(read_settings()) as store:
        print(format_version_table(ModelRegistry(store).list_versions()))


def roll_back_version(
    version: Annotated[
        int | None,
        Argument(
            help="Version to make live, from `bayesctr models`. Default: the predecessor of the "
            "target version. Repeat the command to go back further."
        ),
    ] = None,
    frozen: Annotated[
        bool,
        Option(
            "--frozen",
            help="Make the version live now, without its online corrections, and pause learning.",
        ),
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Allow a version that the validation gate rejected.")
    ] = False,
) -> None:
    """Make an earlier model version live again.

    The version becomes live after the learner has replayed the archived feedback that the version
    was not trained on. It becomes live immediately with --frozen, if learning is paused, or if no
    learner is running.
    """
    with open_store(read_settings()) as store:
        registry = ModelRegistry(store)
        version = registry.roll_back(version, frozen, force)
        is_live = registry.wait_until_live()
    state_description = "is live" if is_live else "becomes live after the feedback is replayed"
    if frozen:
        state_description += ", and learning is paused"
    print(f"Version {version} {state_description}")
