import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shardwright.errors import InputError
from shardwright.utils import yaml_io
from shardwright.utils.yaml_io import dump_yaml, parse_documents, read_documents

ALIAS_BOMB = "l0: &l0 [x, x]\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}, *l{n}, *l{n}]\n" for n in range(40))
STRINGS = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | STRINGS | st.sampled_from(["no", "1.5", "~", -0.25, "😀"]),
    lambda children: st.lists(children) | st.dictionaries(STRINGS, children),
    max_leaves=12,
)


def write_and_read(tmp_path, content):
    path = tmp_path / "file.yaml"
    path.write_bytes(content)
    return read_documents(path)


@pytest.mark.parametrize(
    "content",
    [
        b"a: [1, 2]\n",
        b"\xef\xbb\xbfa:\r\n  - 1\r\n  - 2\r\n",
        b"# note\n---\na: [1, 2]  # more\n---\n",
        b"\x1b[34ma\x1b[0m: [1, 2]",
        b'{\n\t"a": [1, 2]\n}',
        "a:\n\u00a0\u00a0- 1\n\u00a0\u00a0-\u00a02".encode(),
        b"<<: &base {a: [3]}\na: [1, 2]",
    ],
)
def test_read_documents_accepts_equivalent_encodings(tmp_path, content):
    assert write_and_read(tmp_path, content) == [{"a": [1, 2]}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1".encode("utf-16"), "save the file as UTF-8"),
        ("a: 1".encode("utf-16-le"), "save the file as plain UTF-8"),
        (b"#\n" * 9000 + "a: 1 # é".encode("cp1252"), "line 9001 is not UTF-8"),
        (b"a:\n\tb: 1\n", "line 2 is indented with a tab"),
        (b"a: 1\nb: 2\na: 3\n", "line 3: duplicate key 'a'"),
        (b"```yaml\na: 1\n```\n", "line 1 is a Markdown fence"),
        ("# ééééé\na: \x1a\n\n\n".encode(), r"line 2 contains the control character '\\x1a'"),
        (b"a: [1]\n b: 2", "line 2: .*check the indentation"),
        (b"a: {{ .Values.a }}", "template"),
        (b"a: " + b"9" * 5000, "cannot be parsed as a number"),
        (b"<<: 1", "<< must be a mapping"),
        (b"[" * 65 + b"]" * 65, "nested deeper than the limit of 64"),
        (b"[" * 100_000, "nest"),
        (ALIAS_BOMB.encode(), "aliases expand past the limit of 2,000,000"),
        (b"a: &a [*a]", r"\*a is undefined or recursive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_documents_error_names_file_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"file.yaml: .*{message}"):
        write_and_read(tmp_path, content)


def test_read_documents_rejects_file_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_io, "MAX_FILE_BYTES", 2048)
    with pytest.raises(InputError, match=r"larger than the limit of 2\.0 KiB"):
        write_and_read(tmp_path, b"#" * 2049)


def test_read_documents_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert write_and_read(tmp_path, b"a: 1") == read_documents(Path("~/file.yaml"))


def test_read_text_file_reads_dash_from_standard_input():
    command = [sys.executable, "-m", "shardwright", "fleet", "--fleet", "-"]
    assert "1 x L4" in subprocess.check_output(command, input="nodes: [{gpus: [L4]}]", text=True)


@pytest.mark.parametrize("text", ["010", "0x74a1", "0000:01:00.0", "2027-01-01T00:00:00Z", "2027-13-01", "="])
def test_parse_documents_keeps_number_like_scalars_as_strings(text):
    assert parse_documents(f"a: {text}", "source") == [{"a": text}]


def test_parse_documents_applies_merge_key_precedence():
    text = "- &x {a: 1, b: 1}\n- &y {b: 2, c: 2, d: 2}\n- {d: 3, <<: [*x, *y]}"
    assert parse_documents(text, "source") == [yaml.safe_load(text)]


def test_parse_documents_resolves_redefined_anchor_to_latest_value():
    assert parse_documents("[&a 1, *a, &a 2, *a]", "source") == [[1, 1, 2, 2]]


@pytest.mark.parametrize("value", ["!!bool x", "!!timestamp x", "!!map x", "!Ref x"])
def test_parse_documents_rejects_tags_other_than_str(value):
    assert parse_documents("a: !!str 1", "source") == [{"a": "1"}]
    with pytest.raises(InputError, match="line 2: unsupported tag"):
        parse_documents(f"a: 1\nb: {value}", "source")


@given(JSON_VALUES)
def test_parse_documents_round_trips_yaml_and_json(value):
    document = [value, value]  # YAML writes the second as an alias
    for text in (dump_yaml(document), json.dumps(document, indent="\t")):
        assert parse_documents(text, "source") == [document]


@given(st.text("ab:-[]{}&*!|>?,'\"#\n\t 01", max_size=30))
def test_parse_documents_raises_only_input_error(text):
    try:
        assert None not in parse_documents(text, "source")
    except InputError as error:
        assert str(error).startswith("source: ")


@pytest.mark.cluster
def test_dump_yaml_quotes_strings_that_kubectl_would_convert(sandbox):
    numbers = ["08", "1e3", "1234e56", "-1e-5", "0o7", "-.5", "1_0e1", "1:30"]
    data = {f"k{index}": text for index, text in enumerate([*numbers, "y", "N", "on", "~", "2027-01-01"])}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "n"}, "data": data}
    sandbox.kubectl("create", "-f", "-", stdin=dump_yaml(config_map))
    assert sandbox.api.get("ConfigMap", "n")["data"] == data
