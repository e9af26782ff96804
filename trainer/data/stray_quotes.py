"""Tells a CSV cell of several lines from rows that a stray quote has merged."""

import re


class StrayQuotes:
    """Finds rows that a stray quote has merged into one cell, which reaches to the next stray quote.

    That is valid CSV, and a real cell of several lines can look the same by chance. So a file is refused only if at
    least half of its cells of several lines read as complete rows.
    """

    def __init__(self, delimiter: str, spaced: bool) -> None:
        # A comma before a space is punctuation, unless the header is written so too.
        self._delimiter = re.compile(re.escape(delimiter) + ("" if spaced or delimiter == "\t" else "(?! )"))
        self._cells, self._merged = 0, 0
        self._first: tuple[int, int] | None = None

    def add(self, line: int, cells: list[str]) -> None:
        """Take note of a row that begins at `line` and spans several lines."""
        for column, cell in enumerate(cells):
            if len(lines := re.split(r"\r\n?|\n", cell)) == 1:
                continue
            self._cells += 1
            if self._are_rows(lines, column, len(cells) - 1):
                self._merged += 1
                self._first = self._first or (line, line + len(lines) - 1)
            line += len(lines) - 1

    def swallowed(self) -> tuple[int, int] | None:
        """Return the first and last line of the first such cell, or None if the file's cells seem to be real."""
        return self._first if 2 * self._merged >= self._cells else None

    def _are_rows(self, lines: list[str], column: int, delimiters: int) -> bool:
        """Return whether the first and last of a cell's lines, and most others, would make complete rows."""
        first, *middle, last = lines
        # Tabs that begin a line are indentation.
        counts = [len(self._delimiter.findall(text.lstrip())) for text in middle if text.strip()]
        ends = [len(self._delimiter.findall(text)) for text in (first, last.lstrip())]
        return delimiters > 0 and ends == [delimiters - column, column] and 2 * counts.count(delimiters) >= len(counts)
