"""Parse the manual's pages, and run their code blocks as a user would."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import bayesctr
from bayesctr_featurestore.redis_client.installer import find_or_install_program
from tests.support.cli_runner import EXECUTABLE_PATH, CliRunner
from tests.support.online.feedback_harness import read_archive
from tests.support.polling import wait_until

PROJECT_DIRECTORY = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(
        str(path.relative_to(PROJECT_DIRECTORY)) for path in PROJECT_DIRECTORY.glob("docs/**/*.md")
    ),
]
"""The paths of the manual's Markdown files, relative to the project directory."""
CODE_FENCE_PATTERN = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL
)

SUBSTITUTIONS = {
    "--rows 100000": "--rows 5000",
    "--rows 20000": "--rows 4000",
    "[:8000]": "[:3600]",  # The number of auctions that the tutorial's bidder runs.
    "bayesctr train ": "bayesctr train --sweeps 60 ",
    "bayesctr retrain ": "bayesctr retrain --sweeps 60 ",
    'label="click")': 'label="click", sweeps=60)',
    "pip install .\n": "",  # test_commands.py tests the installation from a wheel.
    "rollback 7": "rollback 1",  # The tests do not publish as many as 7 versions.
    # The validation gate may reject a model that was trained on so few rows.
    "--since 7d --publish": "--since 7d --publish --force",
}
"""Replacements that are applied to each code block before it runs.

Most of them reduce the run time. `DocsRunner` also replaces the service's port, runs `bayesctr up`
in the background, makes curl fail on HTTP errors, and replaces a leading `sleep` with a wait until
the archive contains every accepted event.
"""

_DOCUMENTED_SERVICE_URL = "http://127.0.0.1:8000"


class CodeBlock(NamedTuple):
    """A fenced code block of a page.

    Attributes:
        language: Language tag of the fence.
        text: Content of the block.
        file_name: Name under which to save the block, if the preceding sentence ends in
            "as `FILE`:".
        output: Expected output, if a text or JSON block follows with no blank line between them.
    """

    language: str
    text: str
    file_name: str | None
    output: CodeBlock | None = None


def read_page(page):
    """Return the Markdown text of `page`, a path relative to the project directory."""
    return (PROJECT_DIRECTORY / page).read_text(encoding="utf-8")


def parse_code_blocks(page):
    """Return the `CodeBlock`s of `page` in order, with each output attached to its command."""
    text = read_page(page)
    blocks = []
    previous_end_offset = 0
    for fence in CODE_FENCE_PATTERN.finditer(text):
        preceding_text = text[previous_end_offset : fence.start()]
        previous_end_offset = fence.end()
        file_name_match = re.search(r"as\s`(\S+)`:\s*\Z", preceding_text)
        block = CodeBlock(
            language=fence["language"],
            text=fence["text"],
            file_name=file_name_match[1] if file_name_match else None,
        )
        if preceding_text == "\n" and block.language in ("text", "json"):
            blocks[-1] = blocks[-1]._replace(output=block)
        else:
            blocks.append(block)
    return blocks


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_FENCE_PATTERN.sub("", read_page(page))


def list_anchors(page):
    """Return the set of link anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


class DocsRunner(ExitStack):
    """Run code blocks in one directory, and stop any service that they started on leaving `with`.

    Args:
        directory: Working directory of the code blocks.
        url: URL of a running service, or None to start a service at the first `bayesctr up` line.

    Attributes:
        cli: `CliRunner` that holds the working directory and the environment.
    """

    def __init__(self, directory, url=None):
        super().__init__()
        self.cli = CliRunner(directory)
        self.url = url
        curl_path = Path(find_or_install_program("curl", "curl", "or deselect the docs tests"))
        search_path = [EXECUTABLE_PATH.parent, os.environ["PATH"], curl_path.parent]
        self.cli.environment["PATH"] = os.pathsep.join(map(str, search_path))
        self.cli.environment["no_proxy"] = "127.0.0.1"

    def run_block(self, block, prelude=""):
        """Save a code block to its file, or else run it and assert that it succeeds.

        If a shell block has a documented output, also assert that the actual output matches it.

        Args:
            block: `CodeBlock` that has a file name, or is Python or shell code.
            prelude: Python code to run before a Python block, in the same process.
        """
        text = block.text.replace(_DOCUMENTED_SERVICE_URL, str(self.url))
        for original_text, replacement in SUBSTITUTIONS.items():
            text = text.replace(original_text, replacement)
        if block.file_name:
            (self.cli.directory / block.file_name).write_text(text)
        elif block.language == "python":
            self._run_command("python", "-c", prelude + text)
        else:
            self._run_shell_script(text, block.output)

    def _run_shell_script(self, script, expected_output):
        # `bayesctr up` does not exit, so remove it here, and start it in the background below.
        script, up_command_count = re.subn(
            r"^bayesctr up *(#.*)?\n\Z", "", script, flags=re.MULTILINE
        )
        script, sleep_command_count = re.subn(r"\Asleep \d+\n", "", script)
        if sleep_command_count:
            wait_until(self._has_archived_all_events, timeout_seconds=180)
        # With -f, curl exits with a nonzero code on an HTTP error status.
        output = self._run_command("sh", "-ec", script.replace("curl ", "curl -fsS "))
        if expected_output:
            _assert_output_matches(expected_output, output)
        if up_command_count and not self.url:
            self.url = self.enter_context(self.cli.run_server("up")).base_url

    def _has_archived_all_events(self):
        with bayesctr.Client(str(self.url)) as client:
            accepted_count = client.status()["feedback"]["accepted"]
        return len(read_archive(self.cli.directory / ".bayesctr/archive")) == accepted_count

    def _run_command(self, *command):
        result = subprocess.run(
            command,
            cwd=self.cli.directory,
            env=self.cli.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout}"
        return result.stdout


def _assert_output_matches(expected_block, output):
    """Compare only the structure of `output` with `expected_block`, because numbers vary.

    JSON must have the same keys, array lengths and value types. For text, the first two words of
    each expected line must be the first two words of a line of `output`.
    """
    if expected_block.language == "json":
        expected = json.loads(expected_block.text)
        actual = json.loads(output[output.index("{") :])
        assert _replace_values_with_types(expected) == _replace_values_with_types(actual)
    else:
        assert _get_line_prefixes(expected_block.text) <= _get_line_prefixes(output), output


def _replace_values_with_types(value):
    if isinstance(value, dict):
        return {key: _replace_values_with_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_values_with_types(item) for item in value]
    return type(value)


def _get_line_prefixes(text):
    """Return a set with a tuple of the first two words of each line. Numbers are not words."""
    return {tuple(re.findall("[A-Za-z_]+", line)[:2]) for line in text.splitlines()} - {()}
