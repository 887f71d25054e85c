import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwright.errors import InputError
from shardwright.fleet.catalog.catalog import get_gpu_spec, list_gpu_specs
from shardwright.fleet.fleet_file_writer import format_fleet_file
from shardwright.fleet.loader import (
    load_fleet,
    load_node_report,
    load_node_reports,
    parse_fleet_documents,
    parse_gpu_nodes,
    parse_gpus,
)
from shardwright.fleet.node_report import NodeReport, build_node
from shardwright.fleet.types import MeasuredAllReduce, Network, group_equivalent_nodes
from tests.fleet.builders import build_test_node

GIB = 2**30
EXAMPLES = sorted((Path(__file__).parents[2] / "deploy/examples/fleets").glob("*.yaml"))
CANONICAL = """\
nodes:
  - name: rig
    gpus: [{product: RTX 3090, count: 2, memory: 24Gi}]
    topology: |
      GPU0 GPU1
      GPU0 X NV4
      GPU1 NV4 X
    hostMemory: 64Gi
network: {gbps: 25}
"""
TOPOLOGY_BLOCK = "      GPU0 GPU1\n      GPU0 X NV4\n      GPU1 NV4 X\n"
NVIDIA_SMI_OUTPUT = "\t\x1b[4mGPU0\tGPU1\x1b[0m\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n\nLegend:\n\n  X    = Self\n"
EQUIVALENT_FILES = {
    "crlf and bom": "\ufeff" + CANONICAL.replace("\n", "\r\n"),
    "sizes in GB": CANONICAL.replace("Gi", " gb"),
    "a number as the product": CANONICAL.replace("RTX 3090", "3090"),
    "snake case": CANONICAL.replace("hostMemory", "host_memory"),
    "two documents": "# comment\n---\n" + CANONICAL.replace("network:", "---\nnetwork:"),
    "header further right": CANONICAL.replace("      GPU0 GPU1", "              GPU0 GPU1"),
    "pasted and indented": CANONICAL.replace(
        TOPOLOGY_BLOCK, "".join(f"      {line}\n" for line in NVIDIA_SMI_OUTPUT.splitlines())
    ),
    "pasted with its prompt": CANONICAL.replace(
        TOPOLOGY_BLOCK, "me@rig:~$ nvidia-smi topo -m\n" + NVIDIA_SMI_OUTPUT
    ),
    "the shorthand": CANONICAL.replace("[{product: RTX 3090, count: 2, memory: 24Gi}]", "2x3090"),
    "a counted name": CANONICAL.replace("{product: RTX 3090, count: 2, memory: 24Gi}", "2 x RTX 3090"),
    "an empty document first": CANONICAL.replace("network:", "--- {}\n---\nnetwork:"),
    "pasted at the margin": CANONICAL.replace(TOPOLOGY_BLOCK, NVIDIA_SMI_OUTPUT),
}


@pytest.fixture
def write_fleet_file(tmp_path):
    def write_text(text):
        (tmp_path / "fleet.yaml").write_bytes(text.encode())
        return tmp_path / "fleet.yaml"

    return write_text


def build_gpu_node(name, spec=None, **status):
    return {"kind": "GPUNode", "metadata": {"name": name}, "spec": spec, "status": status}


def build_gpu_report(index, product="NVIDIA L4", **fields):
    return {"index": index, "product": product, "uuid": f"GPU-a{index}", **fields}


def test_load_fleet_reads_canonical_file(write_fleet_file):
    (node,) = load_fleet(write_fleet_file(CANONICAL)).nodes
    assert [gpu.spec for gpu in node.gpus] == [get_gpu_spec("RTX 3090")] * 2
    assert (node.name, node.host_memory_bytes, node.network) == ("rig", 64 * GIB, Network(25))
    assert node.links[0][1].kind == "nvlink"


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_load_fleet_accepts_equivalent_files(write_fleet_file, variant):
    assert load_fleet(write_fleet_file(EQUIVALENT_FILES[variant])) == load_fleet(write_fleet_file(CANONICAL))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("network: {gbps: 1}", "no `nodes:`"),
        ("- a", "expected a mapping"),
        (CANONICAL.replace("hostMemory", "hostMemroy"), "did you mean hostMemory"),
        (CANONICAL.replace("count", "cuont"), "did you mean count"),
        (CANONICAL.replace("    hostMemory", "\thostMemory"), "tab"),
        (CANONICAL.replace("24Gi", "24"), "no unit"),
        (CANONICAL.replace("RTX 3090", "RTX 3009"), "node rig: unknown GPU 'RTX 3009'"),
        (CANONICAL.replace("memory: 24Gi", "vendor: AMD"), "made by nvidia, not amd"),
        (CANONICAL.replace("memory: 24Gi", "uuid: GPU-1"), "two GPUs have the uuid GPU-1"),
        (f"{CANONICAL}---\n{CANONICAL}", "two nodes are named 'rig'"),
        ("nodes: [{gpus: [L4], count: 60000}, {gpus: [L4], count: 60000}]", "the limit is 100,000"),
        ("nodes: [{gpus: [{product: L4, count: 128}, L4]}]", "the limit is 128"),
        ("nodes: [{gpus: [{product: L4, tflops: 1e-300}]}]", "tflops: .* 0.01"),
        ("kind: List\nitem: []", "unknown key item; did you mean items"),
        ("kind: GPUNode\nmetadata: {name: a}\nstauts: {}", "unknown key stauts; did you mean status"),
        ("nodes: []\n---\nnetwork: {gbps: 1}\n---\nnetwork: {gbps: 2}", "different networks"),
        ("nodes: [{gpus: [{product: Z9, capability: 86}]}]", "needs its memory"),
        (
            "nodes: [{gpus: [{product: MI300X, capability: 86}]}]",
            "its capability or architecture is nvidia's",
        ),
        ("nodes: [{gpus: [{product: Z9, memory: 8G, capability: 86, vendor: amd}]}]", "is nvidia's"),
        ("kind: List\nitems: [{kind: Node}]", "kubectl get gpunodes"),
    ],
    ids=lambda value: value[-20:],
)
def test_load_fleet_error_names_cause(write_fleet_file, text, message):
    with pytest.raises(InputError, match=message):
        load_fleet(write_fleet_file(text))


def test_gpu_entry_overrides_catalog_values():
    assert build_test_node({"product": "A100", "memory": "80GB"}).gpus[0].spec is get_gpu_spec(
        "A100 SXM 80GB"
    )
    spec = (
        build_test_node({"product": "L4", "memory": "20Gi", "memoryGBps": 250, "tflops": 60.5}).gpus[0].spec
    )
    assert (spec.memory_bytes, spec.memory_bytes_per_s) == (20 * GIB, 250e9)
    assert (spec.flops_16, spec.flops_8) == (60.5e12, 121e12)


@pytest.mark.parametrize(
    ("product", "mebibytes"), [("L40S", 46068), ("RTX 3060", 12288), ("RTX 4090", 24564), ("GB300", 284208)]
)
def test_gpu_entry_excludes_driver_reserve_from_nvidia_smi_total(product, mebibytes):
    assert build_test_node({"product": product, "memory": f"{mebibytes}MiB"}).gpus[0].spec == get_gpu_spec(
        product
    )


@pytest.mark.parametrize(("product", "mebibytes"), [("RTX 3090", 24268), ("A40", 48688), ("T4", 15950)])
def test_gpu_entry_keeps_memory_outside_driver_reserve_range(product, mebibytes):
    assert (
        build_test_node({"product": product, "memory": f"{mebibytes}MiB"}).gpus[0].spec.memory_bytes
        == mebibytes * 2**20
    )


def test_gpu_entry_describes_product_outside_catalog():
    spec = build_test_node({"product": "Z9", "memory": "40Gi", "capability": 8.9}).gpus[0].spec
    assert (spec.product, spec.architecture, spec.capability, spec.provenance) == (
        "Z9",
        "ada",
        89,
        "modelled",
    )
    assert spec.memory_bytes == 40 * GIB
    assert (
        build_test_node({"product": "Z9", "memory": "8Gi", "architecture": "gfx1100"}).gpus[0].spec.vendor
        == "amd"
    )
    with pytest.raises(InputError, match="its capability"):
        build_test_node({"product": "Z9", "memory": "8Gi", "architecture": "ampere"})


@pytest.mark.parametrize(
    ("capability", "expected"), [(9, 90), (12, 120), (12.1, 121), ("sm_90a", 90), (86, 86), (100, 100)]
)
def test_gpu_entry_accepts_capability_spellings(capability, expected):
    assert (
        build_test_node({"product": "Z9", "memory": "8Gi", "capability": capability}).gpus[0].spec.capability
        == expected
    )


def test_link_entry_is_case_insensitive():
    link = build_test_node(("L4", 2), link={"kind": "PCI-E", "path": "CrossSocket"}).links[0][1]
    assert (link.kind, link.path) == ("pcie", "crossSocket")


def test_build_node_uses_reported_shared_memory():
    (gpu,) = build_node("a", NodeReport(gpus=[build_gpu_report(0, sharedMemoryBytes=4096)])).gpus
    assert gpu.spec.shared_memory_bytes == 4096


def test_node_entry_sets_network_and_all_reduces():
    timing = {"ranks": 2, "latencyUs": 12, "busGBps": 20}
    node = build_test_node(("L4", 2), network={"gbps": 200, "rdma": True}, allReduces=[timing])
    assert (node.network, node.all_reduces) == (Network(200, True), (MeasuredAllReduce(2, 12, 20e9),))


def test_identical_nodes_share_gpu_and_link_objects():
    entries = [{"name": "a", "count": 10_000, "gpus": ["L4", "L4"]}, {"name": "b", "gpus": ["L4", "L4"]}]
    nodes = parse_fleet_documents([{"nodes": entries}]).nodes
    assert (nodes[0].name, nodes[9999].name, nodes[-1].name) == ("a-0", "a-9999", "b")
    assert nodes[0].gpus is nodes[9999].gpus
    assert nodes[0].links is nodes[-1].links
    assert len(group_equivalent_nodes(nodes)) == 1


def test_group_equivalent_nodes_ignores_gpu_identities():
    def build_test_gpu_node(name, memory, **fields):
        return build_gpu_node(
            name, gpus=[build_gpu_report(0, uuid=name, **fields), build_gpu_report(1)], hostMemoryBytes=memory
        )

    objects = [
        build_test_gpu_node("a", 64 * GIB + 4096),
        build_test_gpu_node("b", 64 * GIB, pcieWidth=4),
        build_test_gpu_node("c", 64 * GIB + 8192),
    ]
    nodes = parse_gpu_nodes(objects).nodes
    groups = group_equivalent_nodes([*nodes, replace(nodes[0], name="d", device_plugin_free_count=1)])
    assert [[node.name for node in group] for group in groups] == [["a", "c"], ["b"], ["d"]]


def test_select_gpus_keeps_links_of_selected_gpus():
    node = (
        replace(build_test_node(("RTX 3090", 4), link="nvlink"), device_plugin_free_count=4)
        .select_gpus([1, 2, 3])
        .select_gpus([3, 2])
    )
    assert ([gpu.index for gpu in node.gpus], node.device_plugin_free_count) == ([2, 3], 2)
    assert node.links[0][1].kind == "nvlink"


@pytest.mark.parametrize(
    ("text", "products"),
    [
        ("2x5090+3x4090", ["RTX 5090"] * 2 + ["RTX 4090"] * 3),
        ("2 \u00d7 h100, L4", ["H100 SXM", "H100 SXM", "L4"]),
        ("7900 XTX + 7900xt x2", ["Radeon RX 7900 XTX"] + ["Radeon RX 7900 XT"] * 2),
        ("2 T4 + 2 3090 + 3060 12GB", ["T4", "T4", "RTX 3090", "RTX 3090", "RTX 3060"]),
        (
            "gpu_2x_h100_sxm5 and L4 (x2) & 16 GB 4060 Ti",
            ["H100 SXM"] * 2 + ["L4"] * 2 + ["RTX 4060 Ti 16GB"],
        ),
        ("4 L4; 2 A2", ["L4"] * 4 + ["A2"] * 2),
        ("2xT4+MI300X+L40S:1", ["T4", "T4", "MI300X", "L40S"]),
        ("RTX 4090 + rtx3090 + 4090x2", ["RTX 4090", "RTX 3090", "RTX 4090", "RTX 4090"]),
    ],
)
def test_parse_gpus_accepts_shorthand_forms(text, products):
    assert [gpu.spec.product for gpu in parse_gpus(text).nodes[0].gpus] == products


@pytest.mark.parametrize(
    "text", ["", "2x", "0xL4", "2x4090+", "9999999999xL4", "2xA100", "3090 3090", "L4 4"]
)
def test_parse_gpus_rejects_invalid_shorthand(text):
    with pytest.raises(InputError, match="--gpus"):
        parse_gpus(text)


@given(st.text("0123489xXLTH +,:*()", max_size=12))
def test_parse_gpus_raises_only_input_error(text):
    try:
        assert parse_gpus(text).nodes[0].gpus
    except InputError as error:
        assert str(error).startswith("--gpus: ")


def test_load_fleet_excludes_unusable_and_disabled_gpus(write_fleet_file):
    gpus = [build_gpu_report(index, pciAddress=f"0000:0{index}:00.0") for index in range(6)]
    gpus += [
        build_gpu_report(6, partitioned=True),
        build_gpu_report(7, fault="lost"),
        build_gpu_report(8, "Z9"),
    ]
    spec = {"disabledGPUs": [0, "gpu-A1", "00000000:02:00.0", "03:00.0"], "network": {"gbps": 100}}
    items = [build_gpu_node("a", spec, gpus=gpus, network={"gbps": 1}), build_gpu_node("new")]
    a, new = load_fleet(write_fleet_file(json.dumps({"kind": "List", "items": items}))).nodes
    assert ([gpu.index for gpu in a.gpus], a.network, new.gpus) == ([4, 5], Network(100), ())


def test_build_node_equalizes_similar_memory_sizes():
    sizes = [24 * GIB - 2**29, 23 * GIB, 47 * GIB]
    report = NodeReport(
        gpus=[build_gpu_report(i, "RTX 4090", memoryBytes=size) for i, size in enumerate(sizes)]
    )
    first, second, third = (gpu.spec for gpu in build_node("a", report).gpus)
    assert first == second
    assert (first.memory_bytes, third.memory_bytes, third.product) == (23 * GIB, 47 * GIB, "RTX 4090 48GB")


def test_load_node_reports_adds_stable_distinct_identities(write_fleet_file):
    path = write_fleet_file("nodes: [{name: a, count: 2, gpus: [L4, L4]}]")
    reports = load_node_reports(path)
    assert len({gpu.uuid for report in reports.values() for gpu in report.gpus}) == 4
    assert load_node_report(path, "a-1") == reports["a-1"]
    with pytest.raises(InputError, match="no node named 'b'; it has a-0, a-1"):
        load_node_report(path, "b")


def assert_round_trip(reports, directory):
    (directory / "written.yaml").write_text(format_fleet_file(reports))
    expected = tuple(build_node(name, report) for name, report in reports.items())
    assert load_fleet(directory / "written.yaml").nodes == expected


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_fleet_file_round_trips_examples(path, tmp_path):
    assert_round_trip(load_node_reports(path), tmp_path)


def test_fleet_file_round_trips_faulty_and_unknown_gpus(tmp_path):
    gpus = [
        build_gpu_report(0, "NVIDIA GPU", fault="lost"),
        build_gpu_report(1, "Z9"),
        build_gpu_report(2, partitioned=True),
        build_gpu_report(3),
    ]
    assert_round_trip({"007": NodeReport(gpus=gpus), "none": NodeReport()}, tmp_path)


GPU_ENTRIES = st.fixed_dictionaries(
    {"product": st.sampled_from([spec.product for spec in list_gpu_specs()]), "count": st.integers(1, 4)},
    optional={
        "memory": st.integers(2**32, 2**37),
        "pcieWidth": st.sampled_from([1, 8]),
        "tflops": st.just(9.5),
    },
)


@given(st.lists(GPU_ENTRIES, max_size=3), st.sampled_from([None, True, False]))
def test_fleet_file_round_trips_any_node(tmp_path_factory, gpus, peer_to_peer):
    directory = tmp_path_factory.mktemp("fleet")
    timings = [{"ranks": 2, "latencyUs": 9, "busGBps": 3.5}]
    node = {"gpus": gpus, "link": {"peerToPeer": peer_to_peer}, "allReduces": timings, "network": {}}
    (directory / "fleet.json").write_text(json.dumps({"nodes": [node]}))
    assert_round_trip(load_node_reports(directory / "fleet.json"), directory)
