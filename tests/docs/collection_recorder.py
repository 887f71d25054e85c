"""A pytest plugin that appends each session's selected tests to the JSON Lines file in `RECORD_FILE_ENV`."""

import json
import os
from pathlib import Path

RECORD_FILE_ENV = "SHARDWRIGHT_TEST_COLLECTION_FILE"

_deselected_ids = []


def pytest_deselected(items):
    _deselected_ids.extend(item.nodeid for item in items)


def pytest_collection_finish(session):
    markers_by_id = {item.nodeid: [marker.name for marker in item.iter_markers()] for item in session.items}
    with Path(os.environ[RECORD_FILE_ENV]).open("a") as file:
        print(json.dumps({"selected": markers_by_id, "deselected": _deselected_ids}), file=file)
