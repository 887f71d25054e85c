"""The --gpus shorthand for the GPUs of one node: `2x5090+3x4090`, `8 x H100`, `L40S:4` or `A10G`."""

import re
from typing import Any

from shardwright.errors import InputError
from shardwright.fleet.catalog.catalog import find_matching_products

# A count has at most three digits, so "4090x2" is two RTX 4090s. The "gpu_" prefix is for Lambda's instance
# types, such as "gpu_8x_h100_sxm5".
_COUNT_FIRST_PATTERN = re.compile(
    r"(?:gpu_)?(?P<count>\d{1,3})(?: ?[x\u00d7*][ _]?| )(?P<product>.+)", re.IGNORECASE
)
_COUNT_LAST_PATTERN = re.compile(r"(?P<product>.+?) ?\(?[x\u00d7*:=] ?(?P<count>\d{1,3})\)?", re.IGNORECASE)


def parse_gpu_shorthand(text: str) -> list[dict[str, Any]]:
    """Return the equivalent `gpus` list of a fleet file, the YAML description of GPU nodes."""
    terms = re.split(r"[+,&;]|\band\b", text)
    if not all(map(str.strip, terms)):
        raise InputError(f"{text[:80]!r} lacks a GPU name; write it like 2x5090+3x4090")
    return list(map(parse_gpu_term, terms))


def parse_gpu_term(text: str) -> dict[str, Any]:
    """Return the `gpus` entry for one product name with an optional count."""
    term = " ".join(text.split())
    match = _COUNT_FIRST_PATTERN.fullmatch(term) or _COUNT_LAST_PATTERN.fullmatch(term)
    if not match or find_matching_products(term):  # in "16 GB 4060 Ti", 16 is not a count
        return {"product": term}
    return {"product": match["product"], "count": int(match["count"])}
