#!/usr/bin/env python3
"""Runs the commands of docs/tutorial.md in a temporary folder, and checks that each prints the text shown below it.

`flatshard` must be on the PATH.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
SEPARATOR = "=== next block ==="


def main() -> None:
    blocks = re.findall(r"```sh\n(.*?)```\s*(?:```text\n(.*?)\n```)?", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    script = f"echo '{SEPARATOR}'\n".join(commands for commands, _ in blocks)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "docs").symlink_to(DOCS)
        printed = subprocess.run(
            ["bash", "-ec", script], cwd=folder, stdout=subprocess.PIPE, text=True, check=True
        ).stdout
    print(printed)
    for (commands, shown), output in zip(blocks, printed.split(SEPARATOR), strict=True):
        if shown not in output:
            sys.exit(f"{commands}did not print:\n{shown}")


if __name__ == "__main__":
    main()
