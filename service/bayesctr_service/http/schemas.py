"""Define the JSON bodies of requests and responses, and their size limits.

The OpenAPI document is generated from these types, so API users read their docstrings and field
descriptions. `field(name=...)` sets the JSON key where it differs from the attribute name.
`gc=False` exempts a struct that cannot be part of a reference cycle from garbage collector scans.
"""

from typing import Annotated

from msgspec import Meta, Raw, Struct, field

from bayesctr_featurestore.events import Event
from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_featurestore.spec.schema import Spec

MAX_BODY_BYTES = 8 << 20
"""Maximum size of a request body. POST /draws has a smaller limit of its own."""
MAX_CANDIDATES = 10_000
"""Maximum number of candidates in a POST /predict request."""
MAX_DRAWS_CANDIDATES = 8
"""Maximum number of candidates in a POST /draws request."""
MAX_EVENTS = 10_000
"""Maximum number of events in a POST /feedback request."""

PREDICT_FORMAT_HINT = 'The expected format is {"context": {...}, "candidates": [{...}, ...]}.'
"""Sentence appended to the validation errors of POST /predict and POST /draws."""

# Contexts and candidates stay raw JSON until `Model.predict_json` parses and validates them, so
# these two schemas are only documentation.
_OBJECT_SCHEMA = {"type": "object"}
_CANDIDATES_SCHEMA = {
    "type": ["array", "null"],
    "items": _OBJECT_SCHEMA,
    "maxItems": MAX_CANDIDATES,
}

_Context = Annotated[
    Raw,
    Meta(description="Field values that all candidates share.", extra_json_schema=_OBJECT_SCHEMA),
]
ModelVersion = Annotated[
    str, Meta(description='Version number of the model, or "file" with `serve --model`.')
]
ModelRevision = Annotated[int, Meta(description="Number of online updates to that version.")]
LevelCount = Annotated[
    int, Meta(description="Number of levels, which are the field values that have parameters.")
]
DrawCount = Annotated[int, Meta(description="Number of posterior draws; 1 for a point estimate.")]


class PredictRequest(Struct, forbid_unknown_fields=True):
    """Candidates to score. Without `candidates`, the context alone is scored."""

    context: _Context = field(default_factory=lambda: Raw(b"{}"))
    candidates: Annotated[
        Raw,
        Meta(
            description="Field values of each ad to score. They override those of the context.",
            extra_json_schema=_CANDIDATES_SCHEMA,
        ),
    ] = field(default_factory=lambda: Raw(b"null"))


class PosteriorSummary(Struct, gc=False):
    """Summary of the posterior distribution of one candidate's click probability."""

    ctr: Annotated[float, Meta(description="Posterior mean of the click probability.")]
    std: Annotated[
        float | None, Meta(description="Posterior standard deviation; null for a point estimate.")
    ]
    low: Annotated[
        float | None,
        Meta(description="Lower bound of the 90% credible interval; null for a point estimate."),
    ]
    high: Annotated[
        float | None,
        Meta(description="Upper bound of the 90% credible interval; null for a point estimate."),
    ]


class Prediction(PosteriorSummary, gc=False):
    """Predicted click probability of one candidate."""

    sample: Annotated[
        float,
        Meta(
            description="Click probability under one random posterior draw, for Thompson sampling. "
            "All candidates of a request use the same draw."
        ),
    ]


class PredictResponse(Struct):
    """Predictions, and the version and revision of the model that computed them."""

    version: ModelVersion = field(name="model")
    revision: ModelRevision
    predictions: Annotated[list[Prediction], Meta(description="One for each candidate, in order.")]
    ignored_fields: Annotated[
        list[str], Meta(description="Field names in the request that are not in the model's spec.")
    ]


class DrawsRequest(Struct, forbid_unknown_fields=True):
    """Candidates to score, in the format of /predict but with a smaller maximum count."""

    candidates: Annotated[
        list[Annotated[Raw, Meta(extra_json_schema=_OBJECT_SCHEMA)]],
        Meta(
            description="Field values of each ad to score. They override those of the context.",
            min_length=1,
            max_length=MAX_DRAWS_CANDIDATES,
        ),
    ] = field(default_factory=lambda: [Raw(b"{}")])
    context: _Context = field(default_factory=lambda: Raw(b"{}"))


class CandidateDraws(PosteriorSummary, gc=False):
    """Posterior summary and all posterior draws of one candidate's click probability."""

    draws: Annotated[
        list[float],
        Meta(
            description="Click probability under each draw, in the same order for all candidates."
        ),
    ]


class DrawsResponse(Struct):
    """Posterior draws, and the version and revision of the model that computed them."""

    version: ModelVersion = field(name="model")
    revision: ModelRevision
    predictions: Annotated[
        list[CandidateDraws], Meta(description="One for each candidate, in order.")
    ]


class FeedbackRequest(Struct, forbid_unknown_fields=True):
    """Batch of events, stored atomically. A retry is safe, because duplicate events are ignored."""

    events: Annotated[
        list[Event],
        Meta(description="Impressions and clicks.", extra_json_schema={"maxItems": MAX_EVENTS}),
    ]


class FeedbackResponse(Struct):
    """Confirmation that a batch of events is stored."""

    accepted_count: Annotated[
        int, Meta(description="Number of events of this request that were stored in Redis.")
    ] = field(name="accepted")


class ModelStatus(Struct):
    """The model that this worker is serving."""

    version: ModelVersion
    revision: ModelRevision
    level_count: LevelCount = field(name="levels")
    draw_count: DrawCount = field(name="draws")
    rank: Annotated[int, Meta(description="Number of latent factors for each level.")]
    spec: Annotated[Spec, Meta(description="Fields that the model reads.")]


class StatusResponse(Struct):
    """State of serving and of online learning."""

    model: Annotated[ModelStatus | None, Meta(description="Null until a model is loaded.")]
    feedback: FeedbackStatus
    last_error: Annotated[
        str | None,
        Meta(description="Error from loading or updating the live version; null if there is none."),
    ] = field(name="problem")


class MessageResponse(Struct):
    """Result of a health probe, or an error."""

    detail: Annotated[
        str, Meta(description="Result of the probe, or the location and cause of the error.")
    ]
