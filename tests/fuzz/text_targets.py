"""Define the fuzz targets that parse text: requests, events, timestamps, specs and click logs.

Each target takes `rng`, a `random.Random`, and may write files to the working directory. The
fixture model named "varied" has every field kind.
"""

import csv
import io
import json
import tomllib
from pathlib import Path

import msgspec

import bayesctr
from bayesctr_common.timestamps import format_time
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_featurestore.encoding.timestamp_parser import parse_time
from bayesctr_featurestore.formats.csv_fast_path import CsvSplitter
from bayesctr_featurestore.spec.schema import Field, Spec, read_spec
from bayesctr_service.http.request_body import parse_json_body
from bayesctr_service.http.schemas import FeedbackRequest
from bayesctr_service.routes.predict import extract_json_rows
from bayesctr_trainer.batch_prediction import predict_dataset
from tests.fuzz.invariants import (
    FIXTURE_ROWS,
    check_learning,
    check_prediction,
    choose_model_and_rows,
    create_events,
    create_labeled_impressions,
)
from tests.fuzz.mutations import (
    EDGE_CASE_NUMBERS,
    EDGE_CASE_STRINGS,
    mutate_bytes,
    mutate_json_text,
    mutate_json_value,
)
from tests.support.data.model_fixtures import (
    assert_valid_probabilities,
    create_untrained_model,
    load_fixture_model,
)

_FEEDBACK_DECODER = msgspec.json.Decoder(FeedbackRequest)
_VALID_TIMESTAMPS = ["2024-05-10T09:30:00.25+02:00", "1715333400123", "14102100", "7d"]
# The field names and the text of a valid libFM file and of a valid libffm file.
_SPARSE_FILES = [
    (["features"], "# A comment\n1 qid:3 5:1 9:0.5\n-1 2:1e-3 5:2\n0\n+1 7:1 # more\n"),
    (["field_0", "field_1"], "1 0:5:1 1:9:0.5\n0 0:2:1 0:3:1\n1 1:7:1e-3\n"),
]


def fuzz_predict_request(rng):
    """Mutate the body of POST /predict."""
    model, rows = choose_model_and_rows(rng)
    body = {"context": rows[0], "candidates": rng.sample(rows, 2)}
    check_prediction(model, extract_json_rows(mutate_json_text(rng, body)))


def fuzz_feedback_request(rng):
    """Mutate the body of POST /feedback, and learn the events if they are accepted."""
    model, rows = choose_model_and_rows(rng)
    events = [
        *create_labeled_impressions(rows[:2]),
        {
            "type": "impression",
            "id": "a",
            "time": "2024-05-10T09:30:00Z",
            "context": rows[0],
            "candidate": rng.choice(rows),
            "meta": {"arm": 1},
        },
        {"type": "click", "id": "a", "time": 1715333400.5},
    ]
    body = mutate_json_text(rng, {"events": events})
    request = parse_json_body(_FEEDBACK_DECODER.decode, body, format_hint="")
    if request.events:
        check_learning(model, request.events)


def fuzz_timestamp(rng):
    """Parse a timestamp or an edge case, possibly mutated, as a field value or by `parse_time`."""
    text = str(rng.choice([*_VALID_TIMESTAMPS * 10, *EDGE_CASE_STRINGS, *EDGE_CASE_NUMBERS]))
    text = rng.choice([text, mutate_bytes(rng, text.encode()).decode(errors="replace")])
    if rng.random() < 0.5:
        check_prediction(load_fixture_model("varied"), serialize_request({"time": text}, [{}]))
    else:
        format_time(parse_time(text, "time"))


def fuzz_spec(rng):
    """Mutate a TOML spec, and then predict and learn with a model of that spec."""
    model, rows = choose_model_and_rows(rng)
    spec_text = model.spec.to_toml()
    if rng.random() < 0.5:
        data = mutate_bytes(rng, spec_text.encode())
    else:
        json_text = json.dumps(mutate_json_value(rng, tomllib.loads(spec_text)))
        data = msgspec.toml.encode(json.loads(json_text.replace("null", "0")))  # TOML has no null.
    Path("spec.toml").write_bytes(data)
    mutated_model = create_untrained_model(read_spec("spec.toml"))
    check_prediction(mutated_model, serialize_request(rows[0], rows))
    check_learning(mutated_model, create_events(rows[:2]))


def fuzz_csv_file(rng):
    """Mutate a click log in CSV format, with a random delimiter and quoting style."""
    text_buffer = io.StringIO()
    writer = csv.DictWriter(
        text_buffer,
        fieldnames=["click", *FIXTURE_ROWS[0]],
        quoting=rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL]),
        delimiter=rng.choice(",\t;|"),
        lineterminator="\n",
    )
    writer.writeheader()
    writer.writerows(_add_labels(FIXTURE_ROWS))
    _check_mutated_click_log(rng, load_fixture_model("varied"), text_buffer.getvalue())


def fuzz_csv_splitter(rng):
    """Mutate CSV text, and assert that any table from `CsvSplitter` agrees with `str.split`.

    `CsvSplitter` is the CSV reader's fast path. It returns None for text that it does not support.
    """
    data = mutate_bytes(rng, b"1,a,12345678\n0,,123456789\n1,a,1234567\n")
    text = data.decode(errors="replace")
    if table := CsvSplitter(",", ["a", "b", "c"]).split_text(text):
        actual_rows = [list(row.values()) for row in table.to_pylist()]
        assert actual_rows == [line.split(",") for line in text.rstrip("\n").split("\n")]


def fuzz_json_lines_file(rng):
    """Mutate a click log in JSON Lines format."""
    model, rows = choose_model_and_rows(rng)
    mutated_rows = mutate_json_value(rng, _add_labels(rows[:2]))
    _check_mutated_click_log(rng, model, "\n".join(map(json.dumps, mutated_rows)))


def fuzz_libfm_file(rng):
    """Mutate a click log in libFM or libffm format."""
    field_names, text = rng.choice(_SPARSE_FILES)
    fields = tuple(Field(name, "sparse", separator=" ") for name in field_names)
    _check_mutated_click_log(rng, create_untrained_model(Spec("label", fields)), text)


def _add_labels(rows):
    """Return copies of `rows` with a "click" label that alternates between 0 and 1."""
    return [{"click": index % 2} | row for index, row in enumerate(rows)]


def _check_mutated_click_log(rng, model, text):
    """Write a mutation of `text` to a file, and then predict and evaluate on that file."""
    Path("log").write_bytes(mutate_bytes(rng, text.encode()))
    for predictions in predict_dataset(model, Dataset("log")):
        assert_valid_probabilities(predictions.to_numpy())
    bayesctr.Model(model).evaluate("log")


TARGETS = {
    "request": fuzz_predict_request,
    "feedback": fuzz_feedback_request,
    "time": fuzz_timestamp,
    "spec": fuzz_spec,
    "delimited": fuzz_csv_file,
    "splitting": fuzz_csv_splitter,
    "json_lines": fuzz_json_lines_file,
    "libfm": fuzz_libfm_file,
}
