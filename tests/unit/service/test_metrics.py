"""Test request sampling, field value counts, and the aggregation of metrics across workers."""

from collections import Counter

import numpy as np
from numpy.testing import assert_allclose

from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_featurestore.online_store.feedback_status import FeedbackStatus
from bayesctr_model import serialization
from bayesctr_service.metrics.feature_coverage import VALUE_KINDS, count_value_kinds
from bayesctr_service.metrics.recorder import MetricsRecorder
from bayesctr_service.metrics.reservoir import ReservoirSampler
from bayesctr_service.model_loader import ActiveModel, ModelLoader
from tests.support.service.prometheus_text import parse_samples


def test_count_value_kinds_counts_each_candidate_once_per_field(all_field_kinds_model):
    context = {"site": "site-1", "ad": "ad-1", "tags": ["1", "new"], "device": ""}
    candidates = [{}, {"ad": "new"}, {"ad": None}, {"floor_price": 1e6}]

    kind_counts = count_value_kinds(all_field_kinds_model, serialize_request(context, candidates))

    assert_allclose(kind_counts.sum(axis=1), len(candidates))
    counts_by_field = {
        field_name: {kind: count for kind, count in zip(VALUE_KINDS, row, strict=True) if count}
        for field_name, row in zip(all_field_kinds_model.spec.field_names, kind_counts, strict=True)
    }
    assert counts_by_field["site"] == {"trained": 4}
    assert counts_by_field["ad"] == {"trained": 2, "unseen": 1, "missing": 1}
    # `brand` is looked up by `ad` in an entity table.
    assert counts_by_field["brand"] == {"trained": 2, "missing": 2}
    # Each of the two tags counts as half a candidate.
    assert counts_by_field["tags"] == {"trained": 2, "unseen": 2}
    # 1e6 belongs to the last bin, which is a trained level.
    assert counts_by_field["floor_price"] == {"trained": 1, "missing": 3}
    for field_name in ("device", "user", "hour"):
        assert counts_by_field[field_name] == {"missing": 4}


def test_reservoir_sampler_selects_items_uniformly():
    trial_count = 20_000
    items = range(10)
    selection_counts = Counter()
    for _ in range(trial_count):
        sampler = ReservoirSampler()
        for item in items:
            sampler.add_item(item)
        selection_counts[sampler.selected_item] += 1

    # Each item's count is binomial.
    probability = 1 / len(items)
    standard_deviation = np.sqrt(trial_count * probability * (1 - probability))
    actual_counts = [selection_counts[item] for item in items]
    assert_allclose(actual_counts, trial_count * probability, atol=6 * standard_deviation)


def test_recorder_reports_worst_worker_state_and_only_fields_of_active_model(
    model_path, all_field_kinds_model, tmp_path
):
    # Two recorders that share a directory simulate two workers of one replica.
    basic_model = serialization.load_model(model_path)
    model_loaders = [ModelLoader(store=None), ModelLoader(store=None)]
    recorders = [MetricsRecorder(str(tmp_path)), MetricsRecorder(str(tmp_path))]
    feedback_status = FeedbackStatus(state="off", reason=None)

    def scrape_first_worker():
        # Rendering also writes a worker's state to its shared table, so render both workers.
        recorders[1].render_prometheus_text(model_loaders[1], feedback_status)
        text = recorders[0].render_prometheus_text(model_loaders[0], feedback_status)
        return parse_samples(text.decode())

    def assert_gauges(**expected_values):
        metrics = scrape_first_worker()
        assert {name: metrics[name] for name in expected_values} == expected_values

    model_loaders[0].activate_model(ActiveModel(version="2", revision=0, model=basic_model))
    assert_gauges(workers=2, model_ready=0, model_stale=0, model_version=0)
    model_loaders[1].activate_model(ActiveModel(version="1", revision=0, model=basic_model))
    model_loaders[1].last_error = "Version 2 is corrupt."
    assert_gauges(workers=2, model_ready=1, model_stale=1, model_version=1)

    # Each worker analyzes one request, and multiplies its counts by the worker's request count.
    for recorder, ad, request_count in [(recorders[0], "ad-1", 90), (recorders[1], "new", 10)]:
        for _ in range(request_count):
            recorder.record_predictions(
                basic_model, serialize_request({"ad": ad}, [{}]), candidate_count=1
            )
        recorder.analyze_sampled_request()
    metrics = scrape_first_worker()
    ad_counts = {kind: metrics[f"field_values_total ad {kind}"] for kind in VALUE_KINDS}
    assert ad_counts == {"trained": 90, "online": 0, "unseen": 10, "missing": 0}
    assert metrics["sampled_requests_total"] == 2

    model_loaders[0].activate_model(
        ActiveModel(version="3", revision=0, model=all_field_kinds_model)
    )
    exported_fields = {
        key.split()[1] for key in scrape_first_worker() if key.startswith("field_values")
    }
    assert exported_fields == set(all_field_kinds_model.spec.field_names)
    assert exported_fields != set(basic_model.spec.field_names)
