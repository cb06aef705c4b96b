"""Declare the arguments and options that commands in several modules share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

TIME_FORMAT_HELP = (
    "T is an ISO 8601 time, seconds or milliseconds since 1970, 'now', or a duration before now "
    "such as 7d, 12h or 30m."
)

LogsArgument = Annotated[
    list[str],
    Argument(metavar="LOG...", help="Click logs to read: files, directories, globs or URIs."),
]
ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="Model file, as written by `train --out`.")
]
SeedOption = Annotated[
    int,
    Option(
        "--seed",
        min=0,
        help="Random seed. The same input, seed, thread count and CPU give an identical result.",
    ),
]
PortOption = Annotated[
    int, Option("--port", min=1, max=65535, help="TCP port on which the service listens.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON instead of text.")]
WeightOption = Annotated[
    str | None,
    Option(
        "--weight",
        metavar="COLUMN",
        help="Column with the number of identical impressions that each row represents.",
    ),
]
ImpressionsOption = Annotated[
    str | None,
    Option(
        "--impressions",
        metavar="COLUMN",
        help="Column with the number of impressions that each row aggregates. The label is then "
        "the number of clicks among them.",
    ),
]
NegativeRateOption = Annotated[
    float,
    Option(
        "--negative-rate",
        metavar="R",
        help="If the click log is already downsampled, the fraction of the non-clicks that it "
        "retains. Results are corrected to describe the traffic before downsampling.",
    ),
]
SkipBadRowsOption = Annotated[
    bool,
    Option(
        "--skip-bad-rows",
        help="Skip and count rows with the wrong number of columns, an invalid label or invalid "
        "JSON, instead of failing.",
    ),
]
ForceOption = Annotated[
    bool,
    Option(
        "--force",
        help="When publishing, skip the validation gate, which rejects a model that is "
        "miscalibrated or has a significantly higher log-loss than the live model.",
    ),
]


def parse_table_argument(argument: str) -> tuple[str | None, str]:
    """Split a `[KEY=]FILE` argument into the key column, or None if there is none, and the path.

    A path may itself contain "=", so `argument` is not split if it is an existing path, if a "/"
    precedes its first "=", or if nothing follows that "=".

    >>> parse_table_argument("ad=ads.csv"), parse_table_argument("tables/day=1/ads.csv")
    (('ad', 'ads.csv'), (None, 'tables/day=1/ads.csv'))

    Args:
        argument: Value of `--table`, or the argument of the `table` command.
    """
    key_column, _, path = argument.partition("=")
    if path and "/" not in key_column and not Path(argument).exists():
        return key_column, path
    return None, argument
