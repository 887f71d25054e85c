"""Makes the stored cost of each remedy consistent with the replica's estimated overhead.

A remedy is a vLLM flag or a model change, such as zero-padding, that lets vLLM run a parallel layout. Its
time factor multiplies the time per output token.
"""

from math import log

from shardwright.translator.patch import Remedy
from shardwright.translator.result import Verdict

_TIME_FACTOR_DIGITS = 6


def rescale_time_factors(verdict: Verdict, overhead_percent: float) -> Verdict:
    """Return `verdict` with remedy time factors whose product is 1 + `overhead_percent` / 100.

    The factors in `verdict` are coarse estimates, so they only set each remedy's share, on a log scale.
    If all are 1, the shares are equal.
    """
    if not (remedies := verdict.patch.remedies):
        return verdict
    weights = [log(max(1, remedy.cost.time_factor)) for remedy in remedies]
    shares = [weight / sum(weights) if any(weights) else 1 / len(weights) for weight in weights]
    rescaled = tuple(
        _set_time_factor(remedy, (1 + overhead_percent / 100) ** share)
        for remedy, share in zip(remedies, shares, strict=True)
    )
    findings = tuple(
        finding.model_copy(update={"remedy": rescaled[remedies.index(finding.remedy)]})
        if finding.remedy
        else finding
        for finding in verdict.findings
    )
    patch = verdict.patch.model_copy(update={"remedies": rescaled})
    return verdict.model_copy(
        update={"patch": patch, "findings": findings, "overhead_percent": overhead_percent}
    )


def _set_time_factor(remedy: Remedy, time_factor: float) -> Remedy:
    cost = remedy.cost.model_copy(update={"time_factor": round(time_factor, _TIME_FACTOR_DIGITS)})
    return remedy.model_copy(update={"cost": cost})
