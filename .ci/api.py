#!/usr/bin/env python3
"""Compares the public API in `cargo doc`'s pages with tests/released/api.txt, which has a line for each promise.

A line that is gone breaks users. A new one is a new promise, which `--accept` adds to the list.
"""

import html
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

RELEASED = Path(__file__).parent.parent / "tests/released/api.txt"
PAGES = Path(os.environ.get("CARGO_TARGET_DIR", "target")) / "doc/flatshard"
# Whether these hold follows from private fields, and nobody should rely on it.
ACCIDENTAL = re.compile(r"\b(Freeze|Unpin|UnsafeUnpin|UnwindSafe|RefUnwindSafe|StructuralPartialEq) for|!")


def plain(markup: str) -> str:
    """A signature on one line, however rustdoc has wrapped it, and without the names of its arguments."""
    text = " ".join(html.unescape(re.sub("<[^>]*>", "", re.sub("</?div[^>]*>", " ", markup))).split())
    text = re.sub(r",? (?=\))|,$| // .*", "", text.replace("( ", "("))
    return re.sub(r"(?<=\()\w+: |(?<=, )[a-z_]\w*: ", "", text) if "fn " in text else text


def promises(page: str) -> Iterator[str]:
    declaration = re.search('<pre class="rust item-decl">(.*?)</pre>', page, re.S)
    if declaration:
        # Fields, variants and methods get lines of their own, so that one more changes no other.
        yield re.sub(r" ?\{.*|\(/\* private fields \*/\);", "", plain(declaration[1]))
    for part in page.split("<h2 ")[1:]:
        heading = part.split('"')[1]
        if heading in ("implementations", "provided-methods", "variants") or heading.startswith("required-"):
            members = map(plain, re.findall('<h[34] class="code-header">(.*?)</h[34]>', part, re.S))
            prefix = "required " if heading.startswith("required-") else ""
            yield from (prefix + member for member in members if not member.startswith("impl"))
        elif heading == "fields":
            yield from map(plain, re.findall('<span id="structfield.*?<code>(.*?)</code>', part, re.S))
        elif heading in ("trait-implementations", "synthetic-implementations", "foreign-impls"):
            impls = map(plain, re.findall('<h3 class="code-header">(.*?)</h3>', part, re.S))
            yield from (impl for impl in impls if not ACCIDENTAL.search(impl))


def documented() -> set[str]:
    lines: set[str] = set()
    for path in PAGES.rglob("*.*.html"):
        name = "::".join([*path.relative_to(PAGES).parts[:-1], path.name.split(".")[1]])
        found = list(promises(path.read_text()))
        # What is inside these is another crate's promise.
        lines.update(f"{name}: {line}" for line in (found[:1] if name in ("bf16", "f16", "Result") else found))
    return lines


def main() -> int:
    released, now = set(RELEASED.read_text().splitlines()), documented()
    if sys.argv[1:] == ["--accept"]:
        released |= now
        RELEASED.write_text("".join(f"{line}\n" for line in sorted(released)))
    for line in sorted(released - now):
        print(f"released, and now gone or changed: {line}")
    for line in sorted(now - released):
        print(f"new; hide it, or promise it with `.ci/api.py --accept`: {line}")
    return int(released != now)


if __name__ == "__main__":
    sys.exit(main())
