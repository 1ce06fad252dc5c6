"""Regenerates the leaderboard's pages and figures, and the tables between the markers in the docs.

python -m leaderboard.pages [--check]
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from corl_bench.utils.files import write_atomically
from leaderboard.pages import claims, long_track, summaries, variations
from leaderboard.pages.figures import render_figures
from leaderboard.pages.queries import LEADERBOARD_DIRECTORY, build_shipped_tables
from leaderboard.pages.rankings import render_pages

TABLES = claims.TABLES | long_track.TABLES | summaries.TABLES | variations.TABLES
TABLE_PATTERN = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _regenerate_pages(root: Path) -> Iterator[tuple[Path, str]]:
    for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        yield page, TABLE_PATTERN.sub(lambda match: f"{match[1]}\n{TABLES[match[2]]()}\n\n{match[3]}", text)
    for name, text in render_pages(build_shipped_tables()).items():
        yield root / "leaderboard" / name, text


def find_stale_pages(root: Path) -> dict[Path, str]:
    """Return the regenerated text of each page in the repository `root` that is outdated or missing."""
    pages = _regenerate_pages(root)
    return {page: text for page, text in pages if not page.exists() or page.read_text(encoding="utf-8") != text}


def main() -> None:
    """Rewrite the stale pages and the figures. With `--check`, write nothing, and exit with 1 if a page is stale."""
    parser = argparse.ArgumentParser(description="Regenerate the pages and figures from the shipped results.")
    parser.add_argument("--check", action="store_true", help="list the stale pages instead of rewriting them")
    is_check = parser.parse_args().check
    stale_pages = find_stale_pages(LEADERBOARD_DIRECTORY.parent)
    if is_check:
        sys.exit("\n".join(f"{page} is stale. Run `make leaderboard`." for page in stale_pages) or 0)
    for page, text in stale_pages.items():
        write_atomically(page, text.encode())
    for name, content in render_figures():
        write_atomically(LEADERBOARD_DIRECTORY / name, content)


if __name__ == "__main__":
    main()
