"""Checks that every link and anchor of the manual in FOLDER leads somewhere inside that folder.

Usage: manual_links.py FOLDER
"""

import re
import sys
from pathlib import Path


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page, root):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    if not target.exists() or not target.is_relative_to(root):
        return True
    return bool(anchor) and anchor not in anchors(target)


root = Path(sys.argv[1]).resolve()
links = [
    (page, link)
    for page in sorted([*root.glob("*.md"), *root.glob("docs/*.md")])
    for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    if not re.match("https?://", link)
]
broken = [(page, link) for page, link in links if is_broken(link, page, root)]
for page, link in broken:
    print(f"{page.relative_to(root)}: the link to {link} is broken")
print(f"{len(links)} links, {len(broken)} broken")
sys.exit(bool(broken))
