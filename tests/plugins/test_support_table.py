import subprocess
import sys
from pathlib import Path


def test_the_documented_support_tables_are_what_the_kernels_say():
    script = Path(__file__).parents[2] / "ci" / "support_table.py"
    done = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
