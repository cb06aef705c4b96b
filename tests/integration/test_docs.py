"""Test that the manual's examples run, its links resolve, and its reference pages are complete."""

import inspect
import re
import shutil

import polars as pl
import pytest
from typer.main import get_command

import bayesctr
from bayesctr.cli.main import app
from bayesctr.settings import ENV_PREFIX, Settings
from bayesctr_featurestore.spec.schema import read_spec
from tests.support.docs_runner import (
    PAGES,
    PROJECT_DIRECTORY,
    SUBSTITUTIONS,
    DocsRunner,
    list_anchors,
    parse_code_blocks,
    read_page,
    read_prose,
)

SKIP_REASON_BY_PATTERN = {
    r"^make ": "It would install the project, and run these tests or the benchmarks.",
    r"^(docker|helm|kubectl) ": "It needs Docker or a cluster.",
    r"^(image|redis):$": "Helm values need a cluster.",
    r"--engine spark": "It needs a cluster. test_spark.py runs Spark on one machine.",
    r"^bayesctr contest ": "It needs Avazu's files. test_avazu_contest.py simulates them.",
    r"^sum by ": "It needs Prometheus.",
    r"^flowchart ": "It is a diagram.",
    r'^\{"context": \{"id"': "It needs a model with the OpenRTB spec. test_openrtb.py has one.",
}
"""Why the code blocks that match each regular expression are not run.

Any other block is run, saved to the file that it names, or parsed as a spec.
"""

TUTORIAL_PAGE = "docs/getting-started/tutorial.md"
SERVICE_PAGES = [
    "docs/guides/online-learning.md",
    "docs/reference/http-api.md",
    "docs/reference/python-api.md",
]
"""Pages whose examples need the directory and the running service of the tutorial."""

PYTHON_PRELUDE_BY_PAGE = {
    "docs/guides/evaluation.md": (
        "import bayesctr; model = old_model = bayesctr.load('old.safetensors')\n"
    )
}
"""Code that runs before each Python example of a page, to define the names that it uses."""


def list_runnable_blocks(page):
    """Return the code blocks of `page` to run or save.

    This omits the blocks that match `SKIP_REASON_BY_PATTERN`, and TOML blocks without a file name,
    which `test_every_toml_example_is_a_valid_spec` parses instead.
    """
    return [
        block
        for block in parse_code_blocks(page)
        if (block.file_name or block.language != "toml")
        and not any(
            re.search(pattern, block.text, re.MULTILINE) for pattern in SKIP_REASON_BY_PATTERN
        )
    ]


def run_examples(page, runner):
    """Run or save the code blocks of `page` in order, with `runner`, a `DocsRunner`."""
    for block in list_runnable_blocks(page):
        is_runnable = block.file_name or block.language in ("sh", "python")
        assert is_runnable, f"Add a pattern to SKIP_REASON_BY_PATTERN for: {block.text}"
        runner.run_block(block, PYTHON_PRELUDE_BY_PAGE.get(page, ""))


def read_section(page, heading):
    """Return the text between `heading` and the next heading of `page`."""
    pattern = rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)"
    return re.search(pattern, read_prose(page), re.MULTILINE | re.DOTALL)[1]


def parse_first_column_names(text):
    """Return the set of the code spans in the first column of the tables in `text`."""
    first_cells = re.findall(r"^\| (`[^|]*)", text, re.MULTILINE)
    return set(re.findall(r"`([^`]+)`", " ".join(first_cells)))


@pytest.fixture(scope="module")
def tutorial_runner(tmp_path_factory):
    """Yield the `DocsRunner` after the tutorial's last step, with `bayesctr up` still running."""
    with DocsRunner(tmp_path_factory.mktemp("tutorial")) as runner:
        run_examples(TUTORIAL_PAGE, runner)
        yield runner


def test_tutorial_narrows_interval_of_new_ad_in_version_1(tutorial_runner):
    # The tutorial sends feedback for the new ad "sneakers". The ad "unseen" has no feedback.
    # With every context field set to a frequent value, the ad dominates the interval's width.
    context = {
        "site": "site-1",
        "country": "country-1",
        "device": "phone",
        "position": "top",
        "segment": "segment-1",
        "floor_price": 1,
        "advertiser": "shoe-shop",
    }
    with bayesctr.Client(str(tutorial_runner.url)) as client:
        response = client.predict(context, [{"ad": "sneakers"}, {"ad": "unseen"}])
    # The ratio of an interval's bounds measures its width relative to the predicted CTR.
    learned_bound_ratio, unseen_bound_ratio = (
        prediction["high"] / prediction["low"] for prediction in response["predictions"]
    )
    assert response["model"] == "1"
    assert learned_bound_ratio < unseen_bound_ratio


@pytest.mark.parametrize("page", SERVICE_PAGES)
def test_examples_of_service_pages_run_in_tutorial_directory(page, tutorial_runner):
    run_examples(page, tutorial_runner)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if list_runnable_blocks(page) and page not in (TUTORIAL_PAGE, *SERVICE_PAGES)
    ],
)
def test_examples_of_remaining_pages_run_in_separate_directory(page, tutorial_runner, tmp_path):
    # Create the click logs, entity tables and model files that the examples assume to exist.
    tutorial_directory = tutorial_runner.cli.directory
    click_log = pl.read_csv(tutorial_directory / "log.csv")
    click_log.write_csv(tmp_path / "log.csv")
    click_log.rename({"true_ctr": "served_ctr"}).write_csv(tmp_path / "test.csv")
    (tmp_path / "ads.csv").write_text("ad,brand\nad-1,a\nad-2,a\nad-3,b\nad-4,b\n")
    (tmp_path / "new-ads.csv").write_text("ad,brand\nad-5,b\n")
    for name in ("old", "new"):
        shutil.copy(tutorial_directory / "model.safetensors", tmp_path / f"{name}.safetensors")
    run_examples(page, DocsRunner(tmp_path, tutorial_runner.url))


def test_every_substitution_and_skip_pattern_is_used():
    # `SUBSTITUTIONS` has the strings that `DocsRunner` replaces in an example before running it.
    code = "".join(block.text for page in PAGES for block in parse_code_blocks(page))
    assert [text for text in SUBSTITUTIONS if text not in code] == []
    assert [
        pattern for pattern in SKIP_REASON_BY_PATTERN if not re.search(pattern, code, re.MULTILINE)
    ] == []


def test_every_toml_example_is_a_valid_spec(tmp_path):
    spec_texts = [
        block.text
        for page in PAGES
        for block in parse_code_blocks(page)
        if block.language == "toml"
    ]
    assert spec_texts
    for text in spec_texts:
        (tmp_path / "spec.toml").write_text(text)
        assert read_spec(str(tmp_path / "spec.toml")).fields


def test_every_link_resolves():
    broken_links = []
    for page in PAGES:
        page_path = PROJECT_DIRECTORY / page
        # Match each relative Markdown link, "](target#anchor)".
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
            path = page_path.parent / target if target else page_path
            if not path.exists() or (anchor and anchor not in list_anchors(path)):
                broken_links.append(f"{page}: {target}#{anchor}")
    assert broken_links == []


@pytest.mark.parametrize(("index_page", "prefix"), [("README.md", ""), ("docs/README.md", "docs/")])
def test_index_links_every_page(index_page, prefix):
    index_text = read_page(index_page)
    links = [
        f"]({page.removeprefix(prefix)})"
        for page in PAGES
        if page.startswith("docs/") and page != index_page
    ]
    assert [link for link in links if link not in index_text] == []


@pytest.mark.parametrize(("name", "command"), sorted(get_command(app).commands.items()))
def test_command_reference_lists_exactly_the_options(name, command):
    section = read_section("docs/reference/commands.md", name)
    # A section lists the options that it shares with another command in a sentence, not a table.
    shared_options_text = " ".join(re.findall(r"takes these options of .*", section))
    documented_names = {text for text in parse_first_column_names(section) if text.startswith("--")}
    documented_names |= set(re.findall(r"--[\w-]+", shared_options_text))
    option_names = {
        flag for option in command.params for flag in option.opts if flag.startswith("--")
    }
    assert documented_names == option_names


def test_settings_reference_lists_exactly_the_settings():
    setting_names = {field.validation_alias for field in Settings.model_fields.values()}
    assert parse_first_column_names(read_page("docs/reference/settings.md")) == setting_names
    # No page mentions a `BAYESCTR_*` environment variable that does not exist.
    assert set(re.findall(rf"{ENV_PREFIX}\w+", "".join(map(read_page, PAGES)))) <= setting_names


@pytest.mark.parametrize(
    ("heading", "function"),
    [
        ("train", bayesctr.train),
        ("Model.evaluate", bayesctr.Model.evaluate),
        ("Client", bayesctr.Client),
    ],
)
def test_python_reference_lists_exactly_the_parameters(heading, function):
    documented_names = parse_first_column_names(
        read_section("docs/reference/python-api.md", heading)
    )
    parameters = inspect.signature(function).parameters.keys() - {"self"}
    assert {name.lstrip("*") for name in documented_names} == parameters


def test_python_reference_mentions_every_public_name():
    text = read_page("docs/reference/python-api.md")
    undocumented_names = [
        name for name in bayesctr.__all__ if not re.search(rf"`(bayesctr\.)?{name}\b", text)
    ]
    assert undocumented_names == []
