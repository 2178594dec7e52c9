"""Bundles the web page when the package is built. Without Node, the package goes without it."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLE = "src/runrig/_internal/master/page/bundle"


class PageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["artifacts"].append(f"/{BUNDLE}/")
        try:
            _bundle(Path(self.root))
        except (OSError, subprocess.SubprocessError) as error:
            self.app.display_warning(
                f"The web page was not built; it needs Node.js and npm: {error}"
            )


def _bundle(root: Path) -> None:
    """In a copy, since npm would remove a developer's linters from web/node_modules."""
    with tempfile.TemporaryDirectory() as scratch:
        ignore = shutil.ignore_patterns("node_modules")
        web = shutil.copytree(root / "web", Path(scratch, "web"), ignore=ignore)
        subprocess.run(["npm", "install", "--omit=dev"], cwd=web, check=True, timeout=300)
        subprocess.run(["node", "build.js", root / BUNDLE], cwd=web, check=True, timeout=300)
