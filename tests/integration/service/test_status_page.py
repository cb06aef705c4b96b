"""Test the status page in a headless browser, and the routes that it calls."""

import httpx
import numpy as np
import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

import bayesctr
from tests.support.cli_runner import CliRunner
from tests.support.online.feedback_harness import FeedbackHarness, create_impression
from tests.support.online.timeline import read_timeline_totals
from tests.support.polling import wait_until
from tests.support.service.browser import open_browser
from tests.support.service.openapi_contract import check_route_contract

API_KEY = "test-key"
MARKUP = "<img src=x onerror=alert(1)>"
"""Text that would create an element if the page did not escape it."""


class StatusPage:
    """Page object that drives the status page through a Selenium `browser`."""

    def __init__(self, browser):
        self.browser = browser

    def find_elements(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def wait_for_text(self, selector, text):
        """Wait until the first element that matches the CSS `selector` contains `text`."""
        script = "return document.querySelector(arguments[0]).innerText"
        wait_until(lambda: text in self.browser.execute_script(script, selector))

    def refresh_and_wait_for_text(self, selector, text):
        """Force a refresh by clicking a time span button, then wait for `text` in `selector`."""
        self.browser.execute_script("document.querySelector('#spans button').click()")
        self.wait_for_text(selector, text)

    def submit_input(self, label, text):
        """Type `text` into the input whose `aria-label` is `label`, and press Enter."""
        (input_element,) = self.find_elements(f'input[aria-label="{label}"]')
        input_element.send_keys(text, Keys.ENTER)


@pytest.fixture(scope="module")
def page():
    with open_browser() as browser:
        yield StatusPage(browser)


@pytest.fixture(scope="module")
def model_file_client(click_log, tmp_path_factory):
    """Yield a client for a service without Redis.

    Its model is a point estimate, and has a field whose name is `MARKUP`.
    """
    cli = CliRunner(tmp_path_factory.mktemp("model_file"))
    model = bayesctr.train(click_log.rename({"site": MARKUP}), preset="ftrl", progress=False)
    model.save(cli.directory / "model")
    with cli.run_server("serve", "--model", "model") as client:
        yield client


@pytest.fixture
def client(cli, redis_server):
    """Yield a client for a service with two workers, an API key and an empty registry."""
    cli.environment |= {"BAYESCTR_REDIS_URL": redis_server.url, "BAYESCTR_API_KEY": API_KEY}
    with cli.run_server("serve", "--workers", 2, probe_path="/healthz") as client:
        yield client


def test_status_page_tracks_service_from_startup_to_redis_outage(
    page, client, redis_server, model_path, tmp_path
):
    assert client.get("/overview").status_code == 401
    assert client.post("/draws").status_code == 401
    client.headers.update({"Authorization": f"Bearer {API_KEY}", "Connection": "close"})

    # The page asks for the API key, and does not persist it.
    page.browser.get(f"{client.base_url}/#site=site-1&ad=ad-1&ad=unseen")
    wait_until(page.find_elements("#api-key")[0].is_displayed)
    page.submit_input("API key", "wröng")
    page.wait_for_text("#login", "rejected that key")
    page.submit_input("API key", API_KEY)
    page.wait_for_text("#health", "No model is being served")
    assert API_KEY not in page.browser.current_url
    assert page.browser.execute_script("return localStorage.length + sessionStorage.length") == 0

    # Once a model is published, each `sample` of /predict is one of the draws of /draws. The
    # harness publishes version 1, so the model whose note is `MARKUP` is version 2.
    harness = FeedbackHarness(redis_server.url, tmp_path / "archive", model_path)
    harness.registry.publish_model(model_path.read_bytes(), note=MARKUP)
    harness.run_learner()
    request = {"context": {"site": "site-1", "ad": "ad-1"}, "candidates": [{}, {"ad": "unseen"}]}
    wait_until(lambda: client.post("/draws", json=request).json().get("model") == "2")
    responses = [client.post("/predict", json=request) for _ in range(20)]
    # Each pair has the predictions for the seen ad and the unseen ad. A worker that has not loaded
    # the model yet responds with an error.
    prediction_pairs = [
        response.json()["predictions"] for response in responses if response.is_success
    ]
    seen_ad_posterior, unseen_ad_posterior = wait_until(
        lambda: client.post("/draws", json=request).json().get("predictions")
    )
    sample_pairs = {
        tuple(np.float32([seen_prediction["sample"], unseen_prediction["sample"]]).tolist())
        for seen_prediction, unseen_prediction in prediction_pairs
    }
    draw_pairs = set(zip(seen_ad_posterior["draws"], unseen_ad_posterior["draws"], strict=True))
    assert sample_pairs <= draw_pairs
    unseen_ad_ctr = prediction_pairs[0][1]["ctr"]
    assert np.mean(unseen_ad_posterior["draws"]) == pytest.approx(unseen_ad_ctr, rel=1e-3)

    # The page plots the candidates of its URL fragment, labeled A and B, and escapes markup.
    page.refresh_and_wait_for_text("#posterior", f"{100 * unseen_ad_posterior['high']:.3g}%")
    assert len(page.find_elements("#posterior .draw")) == 2 * 32  # Two candidates with 32 draws.
    page.wait_for_text("#versions", MARKUP)
    page.submit_input("floor_price of A", MARKUP)
    page.wait_for_text("#posterior", MARKUP)
    assert not page.find_elements("main img")

    # After feedback at the predicted click rate, the page reports "Healthy".
    click_labels = np.random.default_rng(0).random(2000) < seen_ad_posterior["ctr"]
    events = [
        create_impression(index, clicked=bool(label)) for index, label in enumerate(click_labels)
    ]
    wait_until(lambda: client.post("/feedback", json={"events": events}).is_success)
    harness.run_learner()
    prediction_count = 2 * len(prediction_pairs)
    expected_sums = {"predictions": prediction_count, "events": 2000, "impressions": 2000}
    wait_until(
        lambda: expected_sums.items() <= client.get("/overview").json()["recent"]["sums"].items()
    )
    page.refresh_and_wait_for_text("#health", "Healthy")
    page.wait_for_text("#calibration", f"from {click_labels.sum()} clicks")
    page.wait_for_text("#logloss", "v2")  # The marker of version 2.
    assert page.find_elements("#calibration .band")

    # The page reports a version that the validation gate rejected.
    harness.registry.publish_model(
        model_path.read_bytes(), note="", gate_summary="Log-loss is higher.", is_rejected=True
    )
    page.refresh_and_wait_for_text("#health", "The validation gate rejected version 3")
    page.wait_for_text("#versions", "Log-loss is higher.")

    # Traffic during a Redis outage is added to the timeline when Redis restarts.
    redis_server.kill()
    wait_until(lambda: client.post("/predict", json=request).is_success)
    page.refresh_and_wait_for_text("#health", "Redis is unreachable")
    redis_server.start()
    # The request during the outage had two candidates.
    wait_until(lambda: read_timeline_totals(harness.store).predictions == prediction_count + 2)


def test_status_page_renders_point_estimate_without_redis(page, model_file_client):
    client = model_file_client
    page.browser.get(str(client.base_url))
    page.wait_for_text("#health", "Serving, without learning")
    page.submit_input(f"{MARKUP} of A", '["site-1", "site-2"]')
    response = client.post("/predict", json={"context": {MARKUP: ["site-1", "site-2"]}})
    (prediction,) = response.json()["predictions"]
    page.wait_for_text("#posterior", f"{100 * prediction['ctr']:.3g}%")
    page.wait_for_text("#posterior", "has no credible interval")
    assert not page.find_elements("main img, #posterior .draw")
    assert not page.find_elements("#history")[0].is_displayed()

    # The page loads nothing from another host.
    resources = page.browser.execute_script("return performance.getEntriesByType('resource')")
    resource_hosts = {httpx.URL(resource["name"]).netloc for resource in resources}
    assert resource_hosts == {client.base_url.netloc}
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]


def test_status_page_routes_reject_invalid_requests(model_file_client):
    client = model_file_client
    assert client.get("/overview?span=1y").status_code == 422
    assert client.get("/page/routes.py").status_code == 404
    assert client.post("/draws", json={"context": {"ad": "x" * 70_000}}).status_code == 413
    # No candidates, a candidate that is not an object, too many candidates, and no known field.
    for candidates in ([], [1], [{"ad": "ad-1"}] * 9, [{"typo": 1}]):
        assert client.post("/draws", json={"candidates": candidates}).status_code == 422


@pytest.mark.parametrize(("method", "path"), [("get", "/overview"), ("post", "/draws")])
def test_status_page_routes_conform_to_openapi_document(method, path, model_file_client):
    check_route_contract(model_file_client, method, path)
