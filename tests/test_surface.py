"""What is public is what docs/surface.txt lists. docs/stability.md has the promise."""

import subprocess
import sys
from pathlib import Path

from tools.surface import LIST
from tools.surface.python import PUBLIC_MODULES, unmarked_modules


def test_every_other_module_is_marked_private():
    assert unmarked_modules() == list(PUBLIC_MODULES)


def test_nothing_public_has_gone_and_nothing_unlisted_has_come():
    derive = "import tools.surface as surface; print(*surface.derive(), sep='\\n')"
    result = subprocess.run(  # It runs servers, which take over their process.
        [sys.executable, "-c", derive],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    listed, present = set(LIST.read_text().splitlines()), set(result.stdout.splitlines())
    assert sorted(listed - present) == [], "these are promised: bring them back"
    assert sorted(present - listed) == [], "make these private, or promise them: `make reference`"
