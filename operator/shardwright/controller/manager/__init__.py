"""The operator process: watches, work queue, workers, leader election, probes and metrics."""
