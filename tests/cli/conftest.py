import contextlib
import io
import sys
from types import SimpleNamespace

import pytest

from shardwright.cli.main import run_cli


@pytest.fixture
def cli(monkeypatch):
    """Runs the CLI in-process. The result has the exit code (`status`), stdout (`out`), stderr (`err`)."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["shardwright", *map(str, args)])
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as exit_info,
        ):
            run_cli()
        return SimpleNamespace(status=exit_info.value.code, out=out.getvalue(), err=err.getvalue())

    return run
