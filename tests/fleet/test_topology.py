import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.errors import InputError
from shardwright.fleet.topology.parser import parse_topology
from tests.fleet.builders import build_test_node, format_topology_matrix

MATRIX = [["X", "SYS", "NV4"], ["SYS", "X", "PXB"], ["NV4", "PXB", "X"]]
NVIDIA_SMI_OUTPUT = (
    "$ nvidia-smi topo -m\n"
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tSYS\tNV4\tPIX\t0-7\t0\t\tN/A\n"
    "GPU1\tSYS\t X \tPXB\tSYS\t8-15\t1\t\tN/A\n"
    "GPU2\tNV4\tPXB\t X \tSYS\t8-15\t1\t\tN/A\n"
    "NIC0\tPIX\tSYS\tSYS\t X \n"
    "\nLegend:\n\n  X    = Self\n  NV#  = Bonded NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"
)
TRANSFORMS = {
    "as printed": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "spaces": lambda text: text.expandtabs(),
    "single spaces": lambda text: text.replace("\t", " "),
    "non-breaking spaces": lambda text: text.replace("\t", "\u00a0"),
    "lower case": str.lower,
    "escape character lost": lambda text: text.replace("\x1b", ""),
    "escape character spelled": lambda text: text.replace("\x1b", "^["),
    "quoted": lambda text: text.replace("\n", "\n> "),
    "markdown": lambda text: text.replace("\t", " | ").replace("\n", " |\n| "),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_parse_topology_accepts_reformatted_output(transform):
    assert parse_topology(TRANSFORMS[transform](NVIDIA_SMI_OUTPUT)).links == MATRIX


def test_parse_topology_accepts_single_gpu():
    assert parse_topology("\tGPU0\tCPU Affinity\nGPU0\t X \t0-15\n").links == [["X"]]


def test_parse_topology_corrects_sys_by_cpu_affinity():
    text = "GPU0 GPU1 GPU2 CPU Affinity\nGPU0 X SYS SYS 0-7\nGPU1 SYS X SYS 0-7\nGPU2 SYS SYS X 8-15\n"
    assert parse_topology(text).links[0] == ["X", "NODE", "SYS"]
    assert parse_topology(text.replace("8-15", "0-7")).links[0] == ["X", "SYS", "SYS"]


def test_topology_accepts_soc_label():
    assert (
        build_test_node(("T4", 2), topology=format_topology_matrix([["X", "SOC"], ["SOC", "X"]]))
        .links[0][1]
        .path
        == "crossSocket"
    )


def test_topology_reads_appended_peer_access_matrix():
    access = format_topology_matrix([["X", "CNS", "OK"], ["CNS", "X", "OK"], ["OK", "OK", "X"]])
    links = build_test_node(("RTX 3090", 3), topology=NVIDIA_SMI_OUTPUT + access).links
    assert (links[0][1].peer_to_peer, links[1][2].peer_to_peer) == (False, True)


def test_topology_accepts_amd_smi_tables():
    def format_table(title, diagonal, off_diagonal):
        a, b = "0000:1a:00.0", "0000:2b:00.0"
        return f"{title}:\n    {a} {b}\n{a} {diagonal} {off_diagonal}\n{b} {off_diagonal} {diagonal}\n\n"

    text = (
        format_table("ACCESS", "ENABLED", "ENABLED")
        + format_table("WEIGHT", 0, 15)
        + format_table("LINK TYPE", "SELF", "XGMI")
    )
    link = build_test_node(
        ("MI300X", 2), topology=text + format_table("NUMA BW", "N/A", "50000-50000")
    ).links[0][1]
    assert (link.kind, link.bytes_per_s) == ("xgmi", 64e9)


def test_parse_topology_maps_unknown_amd_link_to_pcie():
    rows = [["SELF", "XGMI", "N/A"], ["XGMI", "SELF", "UNKNOWN"], ["N/A", "UNKNOWN", "SELF"]]
    text = json.dumps([{"links": [{"link_type": cell} for cell in row]} for row in rows])
    assert parse_topology(text).links[1] == ["XGMI", "X", "PCIE"]


def test_topology_accepts_amd_smi_json():
    diagonal, off_diagonal = (
        {"link_status": "ENABLED", "link_type": "SELF"},
        {"link_status": "DISABLED", "link_type": "PCIE"},
    )
    gpus = [{"links": [diagonal, off_diagonal]}, {"links": [off_diagonal, diagonal]}]
    pasted = f"$ amd-smi topology --json\n{json.dumps(gpus)}\n$ "
    link = build_test_node(("MI210", 2), topology=pasted).links[0][1]
    assert (link.kind, link.peer_to_peer) == ("pcie", False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no link matrix"),
        (NVIDIA_SMI_OUTPUT.replace("GPU2\tNV4", "..."), "no row for GPU2"),
        (NVIDIA_SMI_OUTPUT.split("\n", 2)[2], "lacks its header line"),
        (" ".join(format_topology_matrix(MATRIX).split()), "line breaks"),
        (NVIDIA_SMI_OUTPUT.replace("NV4", "NVX"), "unknown link 'NVX' from GPU0 to GPU2"),
        (
            NVIDIA_SMI_OUTPUT.replace("GPU2\tNV4", "GPU2\tNV2"),
            "NV4 from GPU0 to GPU2, but NV2 from GPU2 to GPU0",
        ),
        ("GPU0 GPU1\nGPU0 X PIX\nGPU1 PIX", "GPU1 has 1 cells, not 2"),
        (NVIDIA_SMI_OUTPUT * 2, "two link matrices"),
        ('[{"gpu": 0', "amd-smi"),
        (" " * 1_000_001, "limit"),
    ],
    ids=range(10),
)
def test_parse_topology_error_names_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_topology(text)


def test_topology_must_match_gpu_list():
    with pytest.raises(InputError, match="has 3 GPUs, but gpus lists 2"):
        build_test_node(("RTX 3090", 2), topology=NVIDIA_SMI_OUTPUT)
    device_list = (
        "GPU 0: NVIDIA GeForce RTX 3090 (UUID: GPU-1)\nGPU 1: NVIDIA L4\nGPU 2: NVIDIA GeForce RTX 3090\n"
    )
    assert len(build_test_node("3090", "L4", "3090", topology=device_list + NVIDIA_SMI_OUTPUT).gpus) == 3
    with pytest.raises(InputError, match="GPU 1 is NVIDIA L4, but gpus has RTX 3090"):
        build_test_node(("3090", 2), "L4", topology=device_list + NVIDIA_SMI_OUTPUT)


@given(st.integers(1, 16), st.randoms(), st.sampled_from(["\t", " ", "    "]))
def test_parse_topology_round_trips_any_matrix(gpu_count, random, separator):
    matrix = [["X"] * gpu_count for _ in range(gpu_count)]
    for i in range(gpu_count):
        for j in range(i):
            matrix[i][j] = matrix[j][i] = random.choice(["PIX", "PXB", "PHB", "NODE", "SYS", "NV1", "NV18"])
    assert parse_topology(format_topology_matrix(matrix, separator)).links == matrix


@given(st.integers(0, len(NVIDIA_SMI_OUTPUT)), st.integers(0, 30))
def test_parse_topology_never_misreads_output_with_missing_range(start, length):
    with suppress(InputError):
        links = parse_topology(NVIDIA_SMI_OUTPUT[:start] + NVIDIA_SMI_OUTPUT[start + length :]).links
        assert links == [list(column) for column in zip(*links, strict=True)]
        assert len(links) < 3 or links[0][2] == "NV4"
