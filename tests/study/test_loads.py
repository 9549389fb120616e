"""What counts as loaded by the user's code, and so reaches its keys."""

import linecache
import subprocess
import sys

import pytest

from lm_ablate.models.user_code import UserClass

OBJECTIVE = """
import torch
from lm_ablate import MaskedLM

class Mine(MaskedLM):
    pass
"""
SCRIPT = """
import sys
from pathlib import Path
from lm_ablate.models.user_code import UserClass

assert "torch" not in sys.modules
print(UserClass.read(Path("mine.py"), "Mine").with_loads().loads)
"""


@pytest.mark.lengthy
def test_what_torch_reads_while_it_is_imported_does_not_count(tmp_path):
    (tmp_path / "mine.py").write_text(OBJECTIVE)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "()\n"


def test_source_that_is_read_for_a_traceback_does_not_count(tmp_path):
    (tmp_path / "table.txt").write_text("1")
    reads = "open(__file__.replace('traced.py', 'table.txt')).close()"
    (tmp_path / "traced.py").write_text(f"import inspect\ninspect.stack()\n{reads}\n{OBJECTIVE}")
    linecache.clearcache()
    loads = UserClass.read(tmp_path / "traced.py", "Mine").with_loads().loads
    assert [file for file, _ in loads] == [str(tmp_path / "table.txt")]
