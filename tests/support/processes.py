"""Finding a test's processes."""

import psutil


def sleepers(seconds):
    """How many processes run `sleep SECONDS`. A test picks a number of its own."""
    command = ["sleep", str(seconds)]
    return sum(each.info["cmdline"] == command for each in psutil.process_iter(["cmdline"]))
