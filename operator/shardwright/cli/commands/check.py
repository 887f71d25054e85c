"""`shardwright check`: checks a model's layout against vLLM's constraints on shapes and kernels.

A layout is a replica's TP, PP and DP sizes and whether it uses expert parallelism. A remedy is a vLLM flag or
a change by Shardwright's vLLM plugin, such as padding, that lets vLLM run a layout that it would otherwise
reject. The verdict is native (stock vLLM runs the layout), mitigated (it runs with remedies) or refused. A
finding is one violated constraint.
"""

from typing import Any

from shardwright.cli.console import print_data, print_line, print_table, print_warning
from shardwright.cli.render import build_finding_rows
from shardwright.fleet.catalog.catalog import get_gpu_spec
from shardwright.model.loader import load_model
from shardwright.translator.checker import check
from shardwright.translator.layout import Layout
from shardwright.translator.result import Verdict
from shardwright.utils.schema import validate_input
from shardwright.utils.units import format_bytes

# The description and the style of each verdict status.
_STATUS_DISPLAY = {
    "native": ("stock vLLM supports this layout", "bold green"),
    "mitigated": ("this layout requires remedies, which Shardwright applies", "bold yellow"),
    "refused": ("this layout violates a constraint that has no remedy", "bold red"),
}


def run_check(
    model_source: str, revision: str | None, gpu_name: str, layout_fields: dict[str, Any], output_format: str
) -> bool:
    """Print the verdict. Returns False if the layout is refused."""
    layout, gpu_spec = validate_input(Layout, layout_fields, "options"), get_gpu_spec(gpu_name)
    model = load_model(model_source, revision)
    verdict = check(model, layout, gpu_spec)
    if output_format == "text":
        print_line(f"{model_source} at {layout} on {gpu_spec.product}")
        _print_verdict(verdict)
    else:
        print_data(verdict.model_dump(mode="json"), output_format)
    if model.remote_code:
        print_warning(
            f"{model.remote_code}. Serving it requires --trust-remote-code or model.trustRemoteCode."
        )
    return verdict.status != "refused"


def _print_verdict(verdict: Verdict) -> None:
    description, style = _STATUS_DISPLAY[verdict.status]
    print_line(f"{verdict.status}: {description}", style)
    rows = build_finding_rows(verdict.findings)
    if verdict.status == "mitigated":
        rows.append(("total overhead", f"{verdict.overhead_percent:+.1f}% TPOT (modelled)"))
    if verdict.status != "refused":
        rows.append(("weights", f"{format_bytes(verdict.weight_bytes)} on rank 0"))
    if verdict.nearest:
        rows.append(("supported layouts", ", ".join(str(layout) for layout in verdict.nearest)))
    if verdict.rough:
        rows.append(("rough", "unknown architecture or quantization: some constraints were not checked"))
    print_table(rows)
