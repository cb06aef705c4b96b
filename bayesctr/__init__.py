"""Predict click-through rates with their uncertainty.

    model = bayesctr.train("log.csv")
    model.predict(frame)        # ctr, std, low, high
    model.save("model.safetensors")

This is the only public package. Its imports are lazy: the internal `bayesctr_*` packages, Numba
and httpx are loaded when they are first used, so `import bayesctr` is fast.

Exceptions:
    BayesctrError: Base class of the errors that the user can fix.
    InputError: A click log, spec, model file or option is invalid. It is also a `ValueError`.
    LimitError: An `InputError` for an input that exceeds a documented size or nesting limit.
    ModelRejectedError: The validation gate rejected a model.
    ServiceError: A `Client` or `AsyncClient` request failed. It is not a `BayesctrError`.
"""

from bayesctr.api import Model, load, train
lazy from bayesctr.client import AsyncClient, Client, ServiceError
lazy from bayesctr_common.errors import BayesctrError, InputError, LimitError, ModelRejectedError

__all__ = [
    "AsyncClient",
    "BayesctrError",
    "Client",
    "InputError",
    "LimitError",
    "Model",
    "ModelRejectedError",
    "ServiceError",
    "load",
    "train",
]
