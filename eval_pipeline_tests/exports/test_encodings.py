import csv
import io

import numpy
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.exports.amended import JsonDatasetEncoder, YamlDatasetEncoder
from eval_pipeline.exports.detailed_csv import encode_csv_header, iter_csv_lines
from eval_pipeline.exports.rows import Row, replace_nul
from eval_pipeline.exports.summary_statistics import bootstrap_mean
from eval_pipeline.formats.yaml_tree import load_all, resolve_scalar_types
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.reports.spreadsheet import escape_formula

texts = st.text() | st.text(' ,"\r\n\t=\0#:-|\x85\u2028a') | st.sampled_from(["no", "007", "<<"])
scalars = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | texts
values = st.recursive(
    scalars, lambda children: st.lists(children) | st.dictionaries(texts, children), max_leaves=8
)
BLANK = Row._make([None] * len(Row._fields))


def encode_dataset(encoder, batches):
    return b"".join([*map(encoder.encode_batch, batches), encoder.encode_end()])


def encode_yaml(items):
    return encode_dataset(YamlDatasetEncoder(None), [items])


@given(
    st.lists(st.lists(values, max_size=2), max_size=3), st.dictionaries(texts, values, max_size=2)
)
def test_dataset_does_not_depend_on_batches(batches, metadata):
    items = [item for batch in batches for item in batch]
    root = {"metadata": metadata, "conversations": items} if metadata else items
    assert encode_dataset(JsonDatasetEncoder(metadata), batches) == encode_pretty_json(root)
    content = encode_dataset(YamlDatasetEncoder(metadata), batches)
    assert content == encode_dataset(YamlDatasetEncoder(metadata), [items])
    assert yaml.safe_load(content) == root


@given(st.lists(st.tuples(texts, st.none() | st.floats(0, 1)), min_size=1), st.integers(1, 2))
def test_csv_matches_standard_library_writer(cells, width):
    columns, expected = ["response", "score"][:width], io.StringIO()
    escaped = [(escape_formula(replace_nul(text)), score)[:width] for text, score in cells]
    csv.writer(expected).writerows([columns, *escaped])
    rows = [BLANK._replace(response=text, score=score) for text, score in cells]
    assert (
        b"".join([encode_csv_header(columns), *iter_csv_lines(rows, columns)]).decode()
        == expected.getvalue()
    )


@given(st.lists(values, max_size=3))
def test_yaml_round_trips(value):
    content = encode_yaml(value)
    assert yaml.safe_load(content) == value
    assert [resolve_scalar_types(tree) for tree in load_all(content, [])] == [value]


@pytest.mark.parametrize("number", [1e-7, 2.5e-5, -1e20, 0.1, 3.0])
def test_float_with_exponent_loads_as_number(number):
    content = encode_yaml([number])
    assert yaml.safe_load(content) == [number]
    [[loaded]] = load_all(content, [])
    # Tool arguments need the value and its text.
    assert (resolve_scalar_types(loaded), loaded) == (number, str(number))


@given(st.lists(st.floats(0, 1), min_size=2, max_size=30))
def test_bootstrap_interval_is_within_range_and_deterministic(scores):
    interval = bootstrap_mean(scores)
    assert min(scores) <= interval["low"] <= interval["high"] <= max(scores)
    assert interval == bootstrap_mean(scores)


def test_bootstrap_interval_of_binary_scores():
    expected = {"low": 0.7, "mean": 0.9, "high": 1, "confidence_level": 95}
    assert bootstrap_mean([1.0] * 9 + [0.0]) == expected
    assert bootstrap_mean([1.0]) is None


@pytest.mark.parametrize("size", [8, 40, 300])
@pytest.mark.parametrize("shape", [(1, 1), (8, 0.4), (0.2, 0.2)])
def test_bootstrap_interval_matches_naive_resampling(size, shape):
    generator = numpy.random.default_rng(size)
    scores = generator.beta(*shape, size)
    low, high = numpy.percentile(generator.choice(scores, (20_000, size)).mean(axis=1), [2.5, 97.5])
    interval = bootstrap_mean(list(scores))
    assert (interval["low"], interval["high"]) == pytest.approx((low, high), abs=(high - low) / 25)
