"""Parsing of topology matrices pasted from nvidia-smi, rocm-smi or amd-smi."""

import json
import re
from dataclasses import dataclass
from itertools import takewhile

from shardwright.errors import InputError
from shardwright.fleet.topology.links import (
    NO_PEER,
    PCIE,
    PEER,
    SELF,
    correct_cross_socket_label,
    is_link_label,
)
from shardwright.fleet.types import MAX_GPUS_PER_NODE

MAX_TOPOLOGY_CHARACTERS = 1_000_000

LabelMatrix = list[list[str]]  # a link label, such as NV4 or PIX, for each pair of GPUs

# An ANSI style sequence, also after a browser or a log has dropped or rewritten its escape character.
_ANSI_STYLE_PATTERN = re.compile(r"(?:\x1b|\^\[|\\(?:x1b|033|e|u001b)|[\ufffd\u241b])?\[[0-9;]*m")
_DEVICE_NAME_PATTERN = re.compile(r"GPU\d{1,3}|[0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.\d")
_DEVICE_LIST_PATTERN = re.compile(r"^[ \t>]*GPU (\d{1,3}): ([^\n(]+)", re.MULTILINE)  # `nvidia-smi -L`
_JSON_ARRAY_START_PATTERN = re.compile(r'\[\s*\{\s*"')
_UNKNOWN_LINK_LABELS = {"N/A", "UNKNOWN"}  # printed by amd-smi
_DIAGONAL_LABELS = {SELF, "0", "SELF"}
_PEER_ACCESS_LABELS = {PEER: PEER, "ENABLED": PEER, "TRUE": PEER} | dict.fromkeys(
    (NO_PEER, "CNS", "GNS", "TNS", "DR", "U", "DISABLED", "FALSE"), NO_PEER
)


@dataclass(frozen=True, slots=True)
class ParsedTopology:
    """The content of a pasted topology. At least one of the two matrices is set."""

    gpu_count: int
    links: LabelMatrix | None
    peer_access: LabelMatrix | None  # from `nvidia-smi topo -p2p r`, or AMD's access table
    products: dict[int, str]  # by GPU index, if the output of `nvidia-smi -L` is included


def parse_topology(text: str) -> ParsedTopology:
    """Extract the link and peer access matrices from terminal output, ignoring prompts, legends and NICs."""
    if len(text) > MAX_TOPOLOGY_CHARACTERS:
        raise InputError(f"the topology is longer than the limit of {MAX_TOPOLOGY_CHARACTERS:,} characters")
    text = _ANSI_STYLE_PATTERN.sub("", text).lstrip("\ufeff")
    links = peer_access = None
    json_start = _JSON_ARRAY_START_PATTERN.search(text)
    for table in _parse_amd_smi_json(text[json_start.start() :]) if json_start else _parse_tables(text):
        _check_rows_complete(table)
        labels = {cell for i, row in enumerate(table) for j, cell in enumerate(row[: len(table)]) if i != j}
        if labels and labels <= _PEER_ACCESS_LABELS.keys():
            peer_access = peer_access or _parse_peer_access_matrix(table)
        elif not labels or any(map(is_link_label, labels)):  # skips AMD's tables of weights and hops
            if links and labels:
                raise InputError("the topology contains two link matrices; give each node its own entry")
            links = _parse_link_matrix(table)
    if not (matrix := links or peer_access):
        raise InputError(
            "the topology contains no link matrix; paste the output of `nvidia-smi topo -m`, "
            "`amd-smi topology` or `rocm-smi --showtopo`, line breaks included (in YAML, after `topology: |`)"
        )
    if peer_access and len(peer_access) != len(matrix):
        raise InputError(
            f"the topology has links for {len(matrix)} GPUs, but peer access for {len(peer_access)}"
        )
    products = {int(index): name.strip() for index, name in _DEVICE_LIST_PATTERN.findall(text)}
    return ParsedTopology(len(matrix), links, peer_access, products)


def _parse_tables(text: str) -> list[LabelMatrix]:
    """Return each GPU-by-GPU table in `text`. Rows keep their trailing cells, such as the CPU affinity."""
    tables: list[tuple[list[str], dict[str, list[str]]]] = []  # the column names, and the rows by name
    for line in text.upper().splitlines():
        cells = line.replace("|", " ").strip().lstrip(">. ").split()  # also in a Markdown table or quote
        if not cells or not _DEVICE_NAME_PATTERN.fullmatch(cells[0]):
            continue
        columns = list(takewhile(_DEVICE_NAME_PATTERN.fullmatch, cells))
        if len(columns) > 1 or not (tables or _DIAGONAL_LABELS.intersection(cells)):
            tables.append((columns, {}))
        elif tables:
            tables[-1][1].setdefault(cells[0], cells[1:])
        else:
            raise InputError("the topology lacks its header line, which names the columns")
    for columns, rows in tables:
        if len(columns) > MAX_GPUS_PER_NODE:
            raise InputError(f"the topology has {len(columns)} GPUs; the limit is {MAX_GPUS_PER_NODE}")
        if missing := [column for column in columns if column not in rows]:
            raise InputError(
                f"the topology has no row for {missing[0]}; paste all of it, with its line breaks"
            )
        if extra := [row for row in rows if row not in columns and row[:3] == columns[0][:3] == "GPU"]:
            raise InputError(f"the topology has a row for {extra[0]}, but no column")
    return [[rows[column] for column in columns] for columns, rows in tables]


def _parse_amd_smi_json(text: str) -> list[LabelMatrix]:
    try:
        gpus, _ = json.JSONDecoder().raw_decode(text)  # a shell prompt may follow the JSON
        return [
            [[str(link[key]).upper() or "N/A" for link in gpu["links"]] for gpu in gpus]
            for key in ("link_type", "link_status")
            if key in gpus[0]["links"][0]
        ]
    except ValueError, LookupError, TypeError, RecursionError:
        raise InputError("the topology is not the complete output of `amd-smi topology --json`") from None


def _check_rows_complete(table: LabelMatrix) -> None:
    for index, row in enumerate(table):
        if len(row) < len(table):
            raise InputError(f"the topology's row for GPU{index} has {len(row)} cells, not {len(table)}")


def _parse_peer_access_matrix(table: LabelMatrix) -> LabelMatrix:
    return [
        [SELF if i == j else _PEER_ACCESS_LABELS[row[j]] for j in range(len(table))]
        for i, row in enumerate(table)
    ]


def _parse_link_matrix(table: LabelMatrix) -> LabelMatrix:
    gpu_count = len(table)
    links = [[PCIE if cell in _UNKNOWN_LINK_LABELS else cell for cell in row[:gpu_count]] for row in table]
    for i, row in enumerate(links):
        if row[i] not in _DIAGONAL_LABELS:
            raise InputError(f"the topology's row for GPU{i} has {row[i]!r} on the diagonal; expected X")
        row[i] = SELF
        for j, label in enumerate(row):
            if i != j and not is_link_label(label):
                raise InputError(f"the topology has the unknown link {label!r} from GPU{i} to GPU{j}")
            if j < i and label != links[j][i]:
                raise InputError(
                    f"the topology has {links[j][i]} from GPU{j} to GPU{i}, but {label} from GPU{i} to GPU{j}"
                )
    cpu_affinities = [next((cell for cell in row[gpu_count:] if cell[0].isdigit()), None) for row in table]
    return [
        [correct_cross_socket_label(label, cpu_affinities, i, j) for j, label in enumerate(row)]
        for i, row in enumerate(links)
    ]
