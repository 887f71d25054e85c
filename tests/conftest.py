import os
import signal

from hypothesis import settings

os.environ["VLLM_NO_USAGE_STATS"] = "1"
# A background shell job ignores SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

pytest_plugins = ["tests.sandbox.fixtures"]
