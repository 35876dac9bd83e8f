import subprocess
import sys
from pathlib import Path


def test_the_helper_needs_only_the_standard_library():
    code = "import gateway.tools.helper.main, gateway.tools.helper.stdio"
    # With -S, no installed package can be found.
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(__file__).parents[3], check=True)
