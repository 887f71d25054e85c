"""The operator's liveness probe, when one of its threads hangs or dies."""

import json
import sys
import urllib.error

import pytest

from tests.sandbox.waiting import wait_until

pytestmark = pytest.mark.cluster

# A component fails while a file with its name exists in argv[1]: the watches hang, and any other thread dies.
FAULT_INJECTION_SCRIPT = """
import sys, time
from pathlib import Path
from shardwright.controller.manager import controller, leader_election, watches
from shardwright.controller.manager.main import run_operator

def inject_fault(owner, method_name, component):
    def wrapper(*args, original=getattr(owner, method_name)):
        while Path(sys.argv[1], component).exists():
            assert component == "watches"
            time.sleep(0.02)
        return original(*args)
    setattr(owner, method_name, wrapper)

watches._HEARTBEAT_TIMEOUT_SECONDS = 1
inject_fault(watches.LOOP_DELAY_SECONDS, "observe", "watches")
inject_fault(controller.Controller, "_sync_relisted_kinds", "resync")
inject_fault(leader_election.LeaderElector, "_try_acquire_or_renew", "election")
run_operator(Path(sys.argv[1], "config.json"))
"""


@pytest.mark.parametrize("component", ["election", pytest.param("resync", marks=pytest.mark.slow)])
def test_healthz_fails_while_watches_hang_and_after_thread_dies(module_harness, tmp_path, component):
    settings = {
        "namespace": module_harness.namespace,
        "listen": {"address": "127.0.0.1", "port": 0},
        "leaderElection": {"leaseSeconds": 2, "leaseName": component},
    }
    (tmp_path / "config.json").write_text(json.dumps(settings))

    def is_alive():
        try:
            return module_harness.fetch_operator_path("/healthz", operator) == ""
        except urllib.error.HTTPError as error:
            assert error.code == 503
            return False

    operator = module_harness.start("operator", [sys.executable, "-c", FAULT_INJECTION_SCRIPT, tmp_path])
    wait_until(lambda: operator.check() or "as the leader" in operator.log(), 60)
    wait_until(is_alive)
    (tmp_path / "watches").touch()
    wait_until(lambda: not is_alive())
    (tmp_path / "watches").unlink()
    wait_until(is_alive)
    (tmp_path / component).touch()
    wait_until(lambda: "AssertionError" in operator.log())
    wait_until(lambda: not is_alive(), 10)
    operator.kill()
