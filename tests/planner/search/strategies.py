"""Hypothesis strategies for nodes and requests."""

from hypothesis import strategies as st

from tests.planner.search.builders import build_node, format_topology

PCIE_PRODUCTS = ("RTX 3090", "RTX 5090", "RTX A6000", "L40S")
PRODUCTS = (*PCIE_PRODUCTS, "A100 SXM 40GB", "H100 SXM", "Radeon PRO W7900")
OBJECTIVES = st.sampled_from(["efficiency", "latency", "throughput"])
WORKLOADS = st.fixed_dictionaries(
    {
        "inputTokens": st.sampled_from([256, 3000]),
        "concurrency": st.sampled_from([1, 16, 128]),
        "maxContext": st.just(8192),
    }
)


@st.composite
def draw_node(draw, max_gpu_count):
    """A node with one product or two and default links, or with any mix of NVLink bridges and PCIe paths."""
    gpu_count = draw(st.sampled_from(range(max_gpu_count, 0, -1)))
    product, second_product = draw(st.sampled_from(PRODUCTS)), draw(st.sampled_from(PCIE_PRODUCTS))
    variant = draw(st.sampled_from(["default_links", "custom_links", "mixed_products"]))
    if variant == "mixed_products" and gpu_count > 1 and product in PCIE_PRODUCTS:
        first_count = draw(st.integers(1, gpu_count - 1))
        return build_node(product, first_count, second_product, gpu_count - first_count)
    if variant != "custom_links" or gpu_count == 1:
        return build_node(product, gpu_count)
    order = draw(st.permutations(range(gpu_count)))
    bridge_count = draw(st.integers(0, gpu_count // 2))
    nvlink_pairs = [tuple(sorted(order[2 * index : 2 * index + 2])) for index in range(bridge_count)]
    socket_boundary = draw(st.integers(0, gpu_count))

    def get_label(first, second):
        if (first, second) in nvlink_pairs:
            return "NV4"
        return "PIX" if (first < socket_boundary) == (second < socket_boundary) else "SYS"

    return build_node("RTX A6000", gpu_count, topology=format_topology(gpu_count, get_label))
