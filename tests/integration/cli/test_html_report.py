"""Test the HTML report of `evaluate --report`, as a browser renders it."""

import re

import numpy as np
import polars as pl
import pytest

import bayesctr
from bayesctr_trainer.gibbs.diagnostics import compute_effective_sample_size
from tests.support.data.datasets import create_all_field_kinds_log
from tests.support.service.browser import open_browser

MARKUP_TEXT = '<b>$\\x$ & "広告"'
"""Text that HTML or Matplotlib would interpret if it were not escaped."""
FIRST_PREDICTOR_COLOR = "#0072b2"
"""Plot color of the evaluated model, which precedes the models and columns of `--compare`."""
MIN_PLOT_HEIGHT_PIXELS = 80
FLOOR_PRICE_BIN_COUNT = 7
"""Number of bins, of about equal row counts, in the report's plot of the field `floor_price`."""
WARMUP_SWEEP_COUNT = 20
"""Number of warm-up sweeps among the 60 training sweeps of the `model` fixture."""
POST_WARMUP_SWEEP_COUNT = 40
SECTION_IDS = ["calibration", "roc", "lift", "by", "time", "widths", "chain", "fields"]


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        driver.set_window_size(1200, 900)
        yield driver


def query_elements(browser, selector, expression="textContent"):
    """Return the value of `element.<expression>` for each element that matches `selector`."""
    script = (
        f"return [...document.querySelectorAll(arguments[0])].map(element => element.{expression})"
    )
    return browser.execute_script(script, selector)


def get_text(browser, selector):
    """Return the text of the elements that match `selector`, with whitespace collapsed."""
    return " ".join(" ".join(query_elements(browser, selector)).split())


def test_report_renders_every_plot_and_escapes_user_text(browser, model, click_log, cli):
    # Use markup in a field value, in two column names and in both file names.
    rows = click_log.with_columns(
        pl.col("device").replace("tv", MARKUP_TEXT),
        pl.col("true_ctr").alias(f"{MARKUP_TEXT} rate"),
        pl.when(pl.col("device") == "tv").then(pl.lit(MARKUP_TEXT)).alias(MARKUP_TEXT),
        time=1_700_000_000 + 60 * pl.int_range(pl.len()),
    )
    rows.write_csv(cli.directory / "<i>.csv")
    model.save(cli.directory / "<u>.safetensors")
    options = "--compare", f"{MARKUP_TEXT} rate", "--by", MARKUP_TEXT, "--report", "report.html"
    cli.run("evaluate", "<u>.safetensors", "<i>.csv", *options)

    browser.get((cli.directory / "report.html").as_uri())

    for section_id in SECTION_IDS:
        plot_selector = f"#{section_id} svg"
        plot_heights = query_elements(browser, plot_selector, "getBoundingClientRect().height")
        assert plot_heights[0] > MIN_PLOT_HEIGHT_PIXELS
        line_selector = f"{plot_selector} [style*='{FIRST_PREDICTOR_COLOR}']"
        assert max(query_elements(browser, line_selector, "getBBox().height")) > 0, section_id

    # User text is shown literally.
    assert get_text(browser, "h1") == "<u>.safetensors on <i>.csv"
    assert not query_elements(browser, "b, i, u, script")
    assert MARKUP_TEXT in query_elements(browser, "#by svg text")
    assert MARKUP_TEXT in get_text(browser, "#fields svg text")

    # The log-loss, the bins and the effective sample size equal their recomputed values.
    assert f"{model.evaluate(rows)['logloss']:.4f}" in query_elements(browser, "#metrics td")
    price_plot_text = get_text(browser, "[aria-label=floor_price]")
    # A label has the bin's edge and its percentage of the impressions, such as "≤ 0.5  (14%)".
    bin_labels = re.findall(r"[≤>] ([\d.]+) +\((\d+)%\)", price_plot_text)
    bin_edges, percentages = np.array(bin_labels, float).T
    edge_fractions = np.arange(1, FLOOR_PRICE_BIN_COUNT) / FLOOR_PRICE_BIN_COUNT
    expected_edges = np.quantile(click_log["floor_price"], edge_fractions)
    # The last label, "> edge", repeats the edge of the previous bin.
    assert bin_edges[:-1] == pytest.approx(expected_edges, abs=0.03)
    assert percentages == pytest.approx(100 / FLOOR_PRICE_BIN_COUNT, abs=2)
    post_warmup_losses = np.array(model.training["trace"][WARMUP_SWEEP_COUNT:])
    effective_sample_size = compute_effective_sample_size(post_warmup_losses)
    expected_text = (
        f"Effective sample size: {round(effective_sample_size)} of {POST_WARMUP_SWEEP_COUNT} sweeps"
    )
    assert expected_text in get_text(browser, "#chain")
    assert "is a column of the click log, so it has no intervals" in get_text(browser, "#widths")

    # The page has unique ids, loads no resources, and fits the window.
    element_ids = query_elements(browser, "[id]", "id")
    assert len(element_ids) == len(set(element_ids))
    # An SVG <use> element draws the element whose id it references.
    references = query_elements(browser, "use", "href.baseVal")
    assert {reference.removeprefix("#") for reference in references} <= set(element_ids)
    # The only URL is the empty icon, which prevents a request for favicon.ico.
    assert query_elements(browser, "[src], [href]", "getAttribute('href')") == ["data:,"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert query_elements(browser, "html", "scrollWidth <= element.clientWidth") == [True]


def test_report_explains_each_omitted_plot(browser, click_log, tmp_path):
    rows = click_log.select("click", "device")
    # One sweep stores one draw, so the model has no posterior.
    point_estimate_model = bayesctr.train(rows, sweeps=1, progress=False)
    point_estimate_model.evaluate(rows.filter(click=0), report=tmp_path / "report.html")

    browser.get((tmp_path / "report.html").as_uri())

    for section_id, expected_reason in {
        "time": "no time column",
        "widths": "no posterior, so it has no intervals",
        "chain": "no posterior, so it has no chain",
        "roc": "needs both clicks and non-clicks",
    }.items():
        assert expected_reason in get_text(browser, f"#{section_id}")
        assert not query_elements(browser, f"#{section_id} svg")


def test_report_plots_every_field_kind_except_aggregates(all_field_kinds_model, tmp_path):
    report_path = tmp_path / "report.html"
    model = bayesctr.Model(all_field_kinds_model)
    model.evaluate(create_all_field_kinds_log(300), report=report_path)
    fields_section = report_path.read_text("utf-8").partition('id="fields"')[2]
    expected_names = all_field_kinds_model.spec.field_names[:-3]  # The last three are aggregates.
    assert re.findall("<figcaption>(.*)</figcaption>", fields_section) == expected_names


@pytest.mark.parametrize("report_name", ["log.html", "link.html", "model.html", "unrelated.csv"])
def test_report_overwrites_neither_input_nor_non_html_file(report_name, model, click_log, tmp_path):
    # The inputs have the suffix .html, so they pass the suffix check and only the check for input
    # paths can reject them. unrelated.csv is not an input, so only the suffix check can reject it.
    click_log.head(9).write_csv(tmp_path / "log.html")
    click_log.head(9).write_csv(tmp_path / "unrelated.csv")
    (tmp_path / "link.html").symlink_to("log.html")
    model.save(tmp_path / "model.html")
    report_path = tmp_path / report_name
    original_bytes = report_path.read_bytes()
    with pytest.raises(ValueError, match=r"would be overwritten\. Use a .* for --report"):
        model.evaluate(tmp_path / "log.html", compare=tmp_path / "model.html", report=report_path)
    assert report_path.read_bytes() == original_bytes
