"""Builds the pod status that a kubelet would write."""

from datetime import UTC, datetime


def get_timestamp():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_waiting_status(reason, message=""):
    return {"state": {"waiting": {"reason": reason, "message": message}}, "ready": False, "started": False}


def build_running_status(ready, started=True, started_at=None):
    return {
        "state": {"running": {"startedAt": started_at or get_timestamp()}},
        "ready": ready,
        "started": started,
    }


def build_terminated_status(exit_code, message="", reason=None, started_at=None):
    state = {
        "exitCode": exit_code,
        "reason": reason or ("Error" if exit_code else "Completed"),
        "message": message,
        "startedAt": started_at or get_timestamp(),
        "finishedAt": get_timestamp(),
    }
    return {"state": {"terminated": state}, "ready": False, "started": False}


def _compute_phase(states, init_states):
    codes = [state["terminated"]["exitCode"] for state in states if "terminated" in state]
    if any(state.get("terminated", {}).get("exitCode") for state in init_states):
        return "Failed"
    if len(codes) == len(states):
        return "Failed" if any(codes) else "Succeeded"
    return "Pending" if any("waiting" in state for state in states) else "Running"


def build_pod_status(pod, address, containers, transition_times):
    """`containers` maps names to statuses. `transition_times` is updated when a condition changes."""

    def build_container_statuses(key):
        return [
            {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}
            | containers.get(spec["name"], build_waiting_status("PodInitializing"))
            for spec in pod["spec"].get(key, ())
        ]

    def build_condition(kind, is_true):
        if transition_times.get(kind, (None,))[0] != is_true:
            transition_times[kind] = (is_true, get_timestamp())
        return {"type": kind, "status": str(is_true), "lastTransitionTime": transition_times[kind][1]}

    main, init = build_container_statuses("containers"), build_container_statuses("initContainers")
    ready = all(status["ready"] for status in main)
    restarted = any(status["restartCount"] for status in main)
    phase = _compute_phase([status["state"] for status in main], [status["state"] for status in init])
    return {
        "phase": "Running" if restarted and phase == "Pending" else phase,
        "hostIP": "127.0.0.1",
        "podIP": address,
        "podIPs": [{"ip": address}],
        "startTime": transition_times.setdefault("start", get_timestamp()),
        "containerStatuses": main,
        "initContainerStatuses": init,
        "conditions": [
            build_condition("Initialized", all("terminated" in status["state"] for status in init)),
            build_condition("ContainersReady", ready),
            build_condition("Ready", ready),
        ],
    }
