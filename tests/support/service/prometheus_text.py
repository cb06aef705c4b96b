"""Parse the response of GET /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def parse_samples(text):
    """Parse `text` in the Prometheus text format, and return a dictionary of its samples.

    A Prometheus sample is the value of one time series. Its key is the metric name without the
    prefix "bayesctr_", followed by the label values, all separated by spaces. An example is
    "predict_seconds_count 200".
    """
    return {
        " ".join([sample.name.removeprefix("bayesctr_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
