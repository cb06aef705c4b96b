"""Serve a linear Vowpal Wabbit model with FastAPI, as the baseline for bayesctr's POST /predict.

The BASELINE_MODEL_PATH environment variable names the model file. The model must have the context
features in the Vowpal Wabbit namespace (feature group) `c`, and the candidate ad's features in `a`.
"""

import os
from typing import Any

import vowpalwabbit
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.baselines.vowpal_wabbit_format import format_features


class PredictRequest(BaseModel):
    """The body of POST /predict, in the same format as bayesctr's.

    Attributes:
        context: Features that all candidates share.
        candidates: Features of each ad to score.
    """

    context: dict[str, Any]
    candidates: list[dict[str, Any]]


class PredictResponse(BaseModel):
    """The response to POST /predict.

    Attributes:
        predictions: Click probability of each candidate.
    """

    predictions: list[float]


def create_app() -> FastAPI:
    """Load the model and return the application, for `uvicorn --factory`."""
    app = FastAPI()
    model_path = os.environ["BASELINE_MODEL_PATH"]
    workspace = vowpalwabbit.Workspace(arg_list=["-i", model_path, "--testonly", "--quiet"])

    @app.post("/predict")
    async def predict(request: PredictRequest) -> PredictResponse:
        example_prefix = f"|c {format_features(request.context)} |a "
        predictions = [
            workspace.predict(example_prefix + format_features(candidate))
            for candidate in request.candidates
        ]
        return PredictResponse(predictions=predictions)

    return app
