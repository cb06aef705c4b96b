"""Serve click-rate predictions over HTTP, and accept feedback events.

The service scores with the live version of the model registry in Redis, or with a model file.
A *replica* is one running `bayesctr serve`, and a *worker* is one of its processes. Start reading
at `app`, which assembles the routes of a worker. POST /predict passes through `protocol`,
`routes.predict` and `http.prediction_serializer`.
"""
