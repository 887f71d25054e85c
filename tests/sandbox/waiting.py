import time


def wait_until(condition, timeout=30, description="", interval=0.05):
    """Return the first truthy value of `condition()`. Raises TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = condition.__code__ if hasattr(condition, "__code__") else None
            description = description or (
                f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
            )
            raise TimeoutError(f"waited {timeout} s for {description}")
        time.sleep(interval)
        interval = min(interval * 1.3, max(interval, 0.5))
    return value
