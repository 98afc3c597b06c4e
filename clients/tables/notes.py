"""What the reader says of a file that it could read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """A remark on a file. Its count and its row stand apart, because neither may leave a clinic.

    >>> note = Note.counting(3, "values are odd", "a.csv", column="age", row=7)
    >>> str(note), note.without_count()
    ('a.csv: 3 values are odd (column age, first in row 7)', 'a.csv: some values are odd (column age)')
    """

    #: With a count, this is a template in which `{count}` marks its place; then it holds no user's text.
    text: str
    file: str = ""
    count: int | None = None
    column: str = ""
    #: The number of the first row that it is about.
    row: int | None = None

    @classmethod
    def counting(cls, count: int, text: str, file: str, column: str = "", row: int | None = None) -> "Note":
        """A note that starts with its count. `text` may hold users' text, braces and all."""
        return cls("{count} " + text.replace("{", "{{").replace("}", "}}"), file, count, column, row)

    def _worded(self, count: object, row: int | None) -> str:
        text = self.text if self.count is None else self.text.format(count=count)
        if self.column:
            text += f" (column {self.column})" if row is None else f" (column {self.column}, first in row {row})"
        return f"{self.file}: {text}" if self.file else text

    def __str__(self) -> str:
        return self._worded(self.count, self.row)

    def without_count(self) -> str:
        """Without its row, too."""
        return self._worded("some", None)
