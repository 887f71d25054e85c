# The keys that release 0.3.0 accepts in each document that crosses image versions, by the path of the object.
# They are taken from that release's schemas. Do not add to them: declare a new field with `added_field`.
assignment: [model, revision, servedName, trustRemoteCode, connector, router, args, cacheDir, drainSeconds,
  version, replica, node, leader]
assignment.replica: [layout, role, vendor, stages, engine, patch, findings, overheadPercent, estimate, spareGpus]
assignment.replica.layout: [tensor, pipeline, data, expert]
assignment.replica.stages: [layers, gpus]
assignment.replica.stages.gpus: [node, index, product, pciAddress, uuid, exact]
assignment.replica.engine: [dtype, kvCacheDtype, blockSize, maxContext, maxNumSeqs, maxNumBatchedTokens, gpuMemoryUtilization,
  eager, attentionBackend]
assignment.replica.patch: [version, vllm, architecture, tensor, remedies]
assignment.replica.patch.remedies: [name, kind, summary, cost, args, before, after]
assignment.replica.patch.remedies.cost: [extraBytes, timeFactor, reason, extraCacheBytesPerToken, extraCollectives]
assignment.replica.findings: [constraint, message, remedy]
assignment.replica.findings.remedy: [name, kind, summary, cost, args, before, after]
assignment.replica.findings.remedy.cost: [extraBytes, timeFactor, reason, extraCacheBytesPerToken, extraCollectives]
assignment.replica.estimate: [fits, limit, shortfall, weightBytes, kvCacheBytes, kvCacheTokens, stages, timeToFirstTokenMs,
  timePerOutputTokenMs, outputTokensPerS, queuedRequests, links, rough]
assignment.replica.estimate.stages: [layers, fits, memoryBytes, weightBytes, loadPeakBytes, workingBytes, kvCacheBytes,
  kvCacheTokens, hostMemoryBytes]
assignment.replica.spareGpus: [node, index, product, pciAddress, uuid, exact]
termination: [cause, message, secondary]
benchmarkRequest: [url, loads, context, seed, engine, decode, prefill, decodeCount, prefillCount, gpuNodes]
benchmarkRequest.loads: [inputTokens, outputTokens, concurrency, requests]
benchmarkRequest.engine: [dtype, kvCacheDtype, eager, gpuMemoryUtilization, maxNumSeqs, args]
benchmarkResult: [versions, predicted, measured, retrieval, failure]
benchmarkResult.predicted: [timeToFirstTokenMs, timePerOutputTokenMs, outputTokensPerS]
benchmarkResult.measured: [timeToFirstTokenMs, timePerOutputTokenMs, outputTokensPerS, p99TimeToFirstTokenMs,
  p99TimePerOutputTokenMs, completed, seconds]
benchmarkResult.retrieval: [control, probes]
benchmarkResult.retrieval.control: [promptTokens, depth, found, answer]
benchmarkResult.retrieval.probes: [promptTokens, depth, found, answer]
rankReport: [rank, host, weightBytes, extraBytes, collectiveSeconds]
inspectionReport: [name, config, quantizationConfig, modules, revision, embedder]
