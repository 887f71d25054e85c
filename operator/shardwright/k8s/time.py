"""Conversion between RFC 3339 timestamps and Unix time."""

from datetime import UTC, datetime


def parse_timestamp(timestamp: str) -> float:
    """Return an RFC 3339 timestamp as Unix time in seconds."""
    return datetime.fromisoformat(timestamp).timestamp()


def format_timestamp(unix_seconds: float, precision: str = "seconds") -> str:
    """Return an RFC 3339 timestamp in UTC. `precision` is a `timespec` of `datetime.isoformat`."""
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")
