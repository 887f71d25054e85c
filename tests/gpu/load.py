"""A closed-loop load generator that measures TTFT and TPOT at the client."""

import asyncio
import random
import time
from statistics import median

import aiohttp

from tests.gpu.models import VOCABULARY_SIZE

MEASURED_REQUESTS_PER_CLIENT = 3


def measure_latency_ms(url, workload):
    """Return the median TTFT and TPOT, in milliseconds, with `workload.concurrency` requests in flight."""
    ttft_samples, tpot_samples = zip(*asyncio.run(_run_clients(url, workload)), strict=True)
    return 1000 * median(ttft_samples), 1000 * median(tpot_samples)


async def _run_clients(url, workload):
    generator = random.Random(workload.concurrency)  # another seed for each load, or prefixes would be cached

    async def time_request(session, output_token_count):
        prompt = generator.choices(range(3, VOCABULARY_SIZE), k=workload.input_tokens)
        body = {"prompt": prompt, "max_tokens": output_token_count, "ignore_eos": True, "stream": True}
        started_at = time.perf_counter()
        async with session.post(f"{url}/v1/completions", json=body | {"return_token_ids": True}) as response:
            arrivals = [time.perf_counter() async for line in response.content if line.startswith(b"data: {")]
        return arrivals[0] - started_at, (arrivals[-1] - arrivals[0]) / (output_token_count - 1)

    async def run_client(session, index):
        # The unmeasured first requests differ in length, so that the clients do not prefill in lockstep.
        await time_request(session, 2 + workload.output_tokens * index // workload.concurrency)
        return [
            await time_request(session, workload.output_tokens) for _ in range(MEASURED_REQUESTS_PER_CLIENT)
        ]

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as session:
        by_client = await asyncio.gather(
            *(run_client(session, index) for index in range(workload.concurrency))
        )
    return [sample for samples in by_client for sample in samples]
