"""Valid and invalid EvalSuite files and manifests."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import InputError, evaluate
from eval_pipeline.formats.documents import parse_json, parse_yaml
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.yaml_tree import resolve_scalar_types
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import (
    make_echo_cases,
    make_evalsuite_documents,
    write_evalsuite,
)

SUITE_HEADER = """\
apiVersion: governance.nanohype.dev/v1alpha1
kind: EvalSuite
metadata: {name: smoke}
spec:
  platformRef: {name: shop}
  agentFleetRef: {name: fleet}
"""
CASE = "  cases:\n    - {name: a, input: hi}\n"


def build_endpoint_flags(server):
    return "--endpoint", server.url, "--api", "OpenAI", "--route", "main"


def load_suite(content):
    Path("suite.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_suites(Inputs(files=["suite.yaml"], no_agent_calls=True))[0]


def test_all_errors_are_listed_with_line_numbers_before_any_call(server):
    Path("suite.yaml").write_text(
        SUITE_HEADER
        + """\
  schedule: "0 6 * * 7"
  passThreshold: "85%"
  cases:
    - name: one
      input: hi
      expectContain: [x]
    - name: one
      input: hi
      maxCostUsd: "1,5"
      maxLatencyMs: -1
      expectNotContains: [""]
"""
    )
    result = cli("run", "suite.yaml", *build_endpoint_flags(server))
    assert (result.code, result.out, server.requests) == (2, "", [])
    assert sorted(result.err.splitlines()) == [
        "error: suite.yaml:12: spec.cases[0] (one).expectContain: unknown key; "
        "did you mean 'expectContains'?",
        "error: suite.yaml:13: spec.cases[1] (one).name: 'one' is already the name of [0]",
        "error: suite.yaml:15: spec.cases[1] (one).maxCostUsd: "
        "must be an amount in dollars, such as 0.01, not '1,5'",
        "error: suite.yaml:16: spec.cases[1] (one).maxLatencyMs: "
        "must be greater than or equal to 0",
        "error: suite.yaml:17: spec.cases[1] (one).expectNotContains[0]: must not be empty",
        "error: suite.yaml:7: spec.schedule: "
        "the weekday must be from 0 to 6, not '7' (suite smoke)",
        "error: suite.yaml:8: spec.passThreshold: "
        "must be a decimal from 0 to 1, such as 0.85, not '85%'",
    ]
    assert not Path(".eval-pipeline").exists()


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (SUITE_HEADER + "  cases: [{name: a\n", "suite.yaml:8: not valid YAML"),
        (SUITE_HEADER + CASE + CASE, "suite.yaml:9: the key 'cases' is repeated"),
        (SUITE_HEADER, "neither cases nor casesFromManifest"),
        (SUITE_HEADER + CASE + "  casesFromManifest: a.json", "both cases and casesFromManifest"),
        (SUITE_HEADER + "  casesFromManifest: ../a.json", "suite.yaml:7: .* bare file name"),
        (SUITE_HEADER + "  casesFromManifest: s3://b/a.json", "bare file name"),
        (SUITE_HEADER + "  casesFromManifest: a.json", "a.json is not in"),
        (SUITE_HEADER + CASE + "  passThreshold: ''", "passThreshold"),
        (SUITE_HEADER + CASE + "  passThreshold: 1.5", "passThreshold"),
        (SUITE_HEADER + CASE + "  passthreshold: '1'", "did you mean 'passThreshold'"),
        (SUITE_HEADER + CASE.replace("}", ", maxCostUsd: Infinity}"), "amount in dollars"),
        (SUITE_HEADER + CASE.replace("}", ", maxCostUsd: 0}"), "ambiguous"),
        (SUITE_HEADER + CASE.replace("}", ", expectContains: hi}"), "must be a list"),
        (SUITE_HEADER + CASE.replace("}", ", expectContains: [null]}"), "has no value"),
        (SUITE_HEADER + CASE.replace("}", ", expectRefusal: maybe}"), "must be true or false"),
        (SUITE_HEADER + CASE.replace("hi", "!important hi"), "quote text that starts with !"),
        (
            SUITE_HEADER.replace("EvalSuite", "Evalsuite") + CASE,
            "suite.yaml:2: kind: must be EvalSuite",
        ),
        (
            SUITE_HEADER.replace("smoke", "a, annotations: {eval-pipeline/agent: x}") + CASE,
            "did you mean",
        ),
        (
            SUITE_HEADER.replace("smoke", "a, annotations: {eval-pipeline/repeat: 99}") + CASE,
            "ceiling",
        ),
        (f"{SUITE_HEADER}{CASE}---\n{SUITE_HEADER}{CASE}", "another suite's name"),
        ("```yaml\n" + SUITE_HEADER + CASE + "```", "Markdown fence"),
        (
            SUITE_HEADER.replace("  platformRef", "\tplatformRef") + CASE,
            "suite.yaml:5: .* not tabs",
        ),
        (SUITE_HEADER.replace("apiVersion: ", "apiVersion:\xa0") + CASE, "no-break space"),
        (
            SUITE_HEADER.replace("{name: smoke}", "\n  name:\xa0a") + CASE,
            "mapping; there is a no-break",
        ),
        ("", "no EvalSuite document"),
        ((SUITE_HEADER + CASE).replace("hi", "café").encode("cp1252"), "suite.yaml:8: .* UTF-8"),
        ("a: " + "[" * 200 + "]" * 200, "nested more than 100"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases expand",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_file_raises_input_error(text, expected_error):
    with pytest.raises(InputError, match=expected_error):
        load_suite(text)


def test_unquoted_scalars_keep_source_text():
    suite = load_suite(
        SUITE_HEADER + "  passThreshold: 0.90\n  cases:\n    - name: 007\n      input: 2024-01-02\n"
        "      expectContains: [no, 1.10, 42, 1:30]\n      maxCostUsd: 0.010\n"
    )
    [turn] = suite.cases[0].turns
    assert (suite.threshold, suite.cases[0].id, turn.query) == ("0.90", "007", "2024-01-02")
    options = [check.options for check in turn.checks]
    assert options == [{"values": ["no", "1.10", "42", "1:30"]}, {"max_usd": "0.010"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bom_utf16_and_crlf_load_identically(encoding):
    text = (
        SUITE_HEADER + "  cases:\n    - name: größe\n      input: |\n        日本語\n        two\n"
    )
    assert load_suite(text.replace("\n", "\r\n").encode(encoding)) == load_suite(text)


def test_manifest_loads_from_directory_flag_or_standalone(server):
    empty_assertions = {"expectNotContains": None, "expectRefusal": False, "maxLatencyMs": 0}
    Path("manifests").mkdir()
    Path("manifests/a.json").write_text(
        json.dumps(make_echo_cases(2, maxCostUsd="", **empty_assertions))
    )
    Path("b.json").write_text(json.dumps(make_echo_cases(3)), "utf-16")
    suite = write_evalsuite(server.url, [], casesFromManifest="a.json")
    assert list(evaluate(suite).results.metric) == ["assert:contains"] * 2
    assert evaluate(suite, manifest="b.json").cases.passed == 3
    assert cli("run", "b.json", *build_endpoint_flags(server), "--json").json["suite"] == "b"
    assert "no suite names this manifest" in cli("run", suite, "b.json").err


@pytest.mark.parametrize(
    ("manifest", "expected_error"),
    [
        ('[\n{"name": "a", "input": "", "maxCostUsd": 0.1}]', r"m.json:2: \[0\] \(a\).maxCostUsd"),
        ('[{"name": "a", "input": "", "input": "b"}]', "'input' is repeated in 'a'"),
        ('[{"name": "a", "input": "", "maxLatencyMs": "5"}]', "whole number"),
        ('[{"name": "", "input": ""}]', "must not be empty"),
        ('{"cases": []}', "no wrapper"),
        ('[\n{"name": "a",}]', "m.json:2: not valid JSON: Illegal trailing comma"),
        ("// cases\n[]", "JSON has no comments"),
        ("", "the file is empty"),
        ("[" * 5000 + "]" * 5000, "nested more than"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_manifest_raises_input_error(server, manifest, expected_error):
    Path("m.json").write_text(manifest)
    with pytest.raises(InputError, match=expected_error):
        evaluate(write_evalsuite(server.url, [], casesFromManifest="m.json"))


def test_empty_manifest_is_inconclusive(server):
    Path("m.json").write_text("[]")
    suite = write_evalsuite(server.url, [], casesFromManifest="m.json", passThreshold="0")
    result = cli("run", suite, "--json")
    assert (result.code, result.json["verdict"], result.json["score"]) == (3, "inconclusive", 0)


def test_resources_load_from_multiple_files_and_list_kind(server):
    gateway, fleet, suite = make_evalsuite_documents(server.url, make_echo_cases(1))
    other = {"kind": "Tenant", "metadata": {"name": "x"}}
    Path("config").mkdir()
    Path("config/a.yaml").write_text(yaml.dump({"kind": "List", "items": [gateway, other, fleet]}))
    Path("config/b.yml").write_text("# only a comment\n---\n" + yaml.dump(suite) + "---\n")
    assert evaluate("config")


@pytest.mark.parametrize(
    ("edit", "expected_error"),
    [
        (lambda d: d[1]["spec"].update(platformRef={"name": "other"}), "belongs to the Platform"),
        (lambda d: d[1]["metadata"].update(name="other"), "no AgentFleet 'fleet'"),
        (lambda d: d[1]["spec"]["agents"][0].update(modelRoute="gone"), "serves no route 'gone'"),
        (lambda d: d[0].pop("status"), "pass --endpoint URL and --api"),
        (lambda d: d[0]["status"]["routes"][0].update(api="Cohere"), "'OpenAI' or 'Anthropic'"),
        (lambda d: d[0]["status"]["routes"][0].update(baseURL="http://u:p@h"), "no user, password"),
        (lambda d: d.append(d[0]), "another ModelGateway"),
    ],
)
def test_invalid_routing_raises_input_error(server, edit, expected_error):
    documents = make_evalsuite_documents(server.url, make_echo_cases(1))
    edit(documents)
    Path("suite.yaml").write_text(yaml.dump_all(documents))
    with pytest.raises(InputError, match=expected_error):
        evaluate("suite.yaml")


trees = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


@given(trees)
def test_yaml_and_json_round_trip(tree):
    assert resolve_scalar_types(parse_yaml("f", yaml.dump([tree]).encode())[0].data) == [tree]
    assert parse_json("f", json.dumps(tree).encode()).data == tree


@given(st.lists(st.tuples(st.integers(0, 400), st.binary(max_size=3) | st.sampled_from(
    [b"[", b"{", b"&a ", b"*a", b": ", b"- ", b"\n", b"<<: ", b"null", b"? ", b"!!set "]
)), max_size=4))  # fmt: skip
def test_mutated_file_loads_or_raises_error_naming_the_file(edits):
    content = (SUITE_HEADER + "  schedule: '@daily'\n" + CASE).encode()
    for position, insert in edits:
        position %= len(content)
        content = content[:position] + insert + content[position + 1 :]
    try:
        assert load_suite(content).cases
    except InputError as error:
        assert all("suite.yaml" in message for message in error.problems)
