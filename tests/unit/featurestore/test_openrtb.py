"""Test the built-in OpenRTB spec and the selection of an item from the `imp` array."""

import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayesctr
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import read_spec
from tests.support.prediction_paths import predict_via_feedback, predict_via_request

BANNER_IMP = {
    "id": "1",
    "banner": {"format": [{"w": 300, "h": 250}, {"w": 728, "h": 90}]},
    "secure": "1",
}
VIDEO_IMP = {"id": 2, "video": {"w": 640, "skip": True}, "tagid": "top", "bidfloor": 0.5}
BID_REQUEST = {
    "id": "r",
    "tmax": 99.5,
    "site": {"cat": ["IAB1", "IAB2"]},
    "imp": [BANNER_IMP, VIDEO_IMP],
}
CLICK_RATE_BY_IMP_ID = {1: 0.1, 2: 0.5}
CTR_COLUMN_INDEX = 0


@pytest.fixture(scope="module")
def click_log_path(tmp_path_factory):
    """Return a JSON Lines click log whose rows alternate between the banner and the video."""
    rng = np.random.default_rng(0)
    lines = []
    for row_index in range(3000):
        imp_id = 1 + row_index % 2
        is_click = rng.random() < CLICK_RATE_BY_IMP_ID[imp_id]
        impression = BID_REQUEST | {"imp_id": imp_id, "crid": row_index % 3, "click": is_click}
        lines.append(json.dumps(impression))
    path = tmp_path_factory.mktemp("openrtb") / "log.jsonl"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def openrtb_model(click_log_path):
    """Return the internal `bayesctr_model.model.Model`, trained with the built-in OpenRTB spec."""
    return bayesctr.train(click_log_path, spec="openrtb", sweeps=60, progress=False)._model


@pytest.mark.parametrize("predict", [predict_via_request, predict_via_feedback])
def test_imp_id_selects_an_item_and_defaults_to_the_first(predict, openrtb_model):
    def assert_predictions(context, candidates, expected):
        assert_allclose(predict(openrtb_model, context, candidates), expected, rtol=1e-4)

    # In these reference predictions, each candidate has one `imp` object, so nothing is selected.
    banner_prediction, video_prediction = predict_via_request(
        openrtb_model, BID_REQUEST | {"imp": None}, [{"imp": BANNER_IMP}, {"imp": VIDEO_IMP}]
    )
    predicted_ctrs = [banner_prediction[CTR_COLUMN_INDEX], video_prediction[CTR_COLUMN_INDEX]]
    assert predicted_ctrs == pytest.approx(list(CLICK_RATE_BY_IMP_ID.values()), abs=0.06)

    candidates = [{}, {"imp_id": "2"}, {"imp_id": 1}]
    assert_predictions(
        BID_REQUEST, candidates, [banner_prediction, video_prediction, banner_prediction]
    )
    assert_predictions(
        BID_REQUEST | {"imp_id": 2},
        candidates,
        [video_prediction, video_prediction, banner_prediction],
    )
    assert_predictions(
        {}, [BID_REQUEST | {"imp_id": 2}, BID_REQUEST], [video_prediction, banner_prediction]
    )

    # A candidate's dotted key, such as "imp.tagid", overrides the value in the selected item.
    other_tag_prediction = predict_via_request(
        openrtb_model, BID_REQUEST | {"imp": VIDEO_IMP | {"tagid": "other"}}, [{}]
    )
    assert_predictions(BID_REQUEST, [{"imp_id": 2, "imp.tagid": "other"}], other_tag_prediction)

    with pytest.raises(ValueError, match=r"\[1\]: imp_id does not match the id of any item"):
        predict(openrtb_model, BID_REQUEST, [{}, {"imp_id": 3}])


def test_predict_reports_no_unknown_names_for_a_bid_request(openrtb_model):
    request_json = serialize_request(BID_REQUEST, [{"imp_id": 2}])
    _, unknown_names = openrtb_model.predict_json(request_json, max_rows=9)
    assert unknown_names == []


def test_predict_rejects_too_many_imp_values(openrtb_model):
    # 9,000 candidates each copy 900 values, which exceeds the limit of 2,000,000.
    context = {"imp": [{"id": 1, "tagid": [*range(900)]}]}
    with pytest.raises(ValueError, match="values of imp exceeds"):
        predict_via_request(openrtb_model, context, [{"imp_id": 1}] * 9000)


def test_predict_returns_same_results_for_nested_data_frame_and_json_lines(
    click_log_path, openrtb_model
):
    model = bayesctr.Model(openrtb_model)
    frame = pl.read_ndjson(click_log_path)
    assert_allclose(model.predict(frame), model.predict(click_log_path), rtol=1e-4)


def test_spec_inference_finds_fields_inside_imp(click_log_path):
    model = bayesctr.train(click_log_path, sweeps=30, progress=False)
    assert "imp.tagid" in model.spec
    assert model.evaluate(click_log_path)["auc"] > 0.65


def test_openrtb_spec_reads_no_personal_data():
    # OpenRTB's names for the user, IP address, device ids, user agent, exact location and page URL.
    personal_names = {
        "user", "ip", "ipv6", "ifa", "ua", "lat", "lon", "zip", "city", "page", "didsha1",
    }  # fmt: skip
    for column in FeaturePlan(read_spec("openrtb")).inputs.values():
        assert personal_names.isdisjoint(column.name.split("."))
