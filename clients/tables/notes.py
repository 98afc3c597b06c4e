"""What the reader says of a file that it could read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """A remark on a file. Its count stands apart, because an exact count must not leave a clinic.

    >>> note = Note("skipped {count} empty rows", "a.csv", 3)
    >>> str(note), note.without_count()
    ('a.csv: skipped 3 empty rows', 'a.csv: skipped some empty rows')
    """

    #: With a count, this is a template in which `{count}` marks its place; then it holds no user's text.
    text: str
    file: str = ""
    count: int | None = None

    @classmethod
    def counting(cls, count: int, text: str, file: str) -> "Note":
        """A note that starts with its count. `text` may hold users' text, braces and all."""
        return cls("{count} " + text.replace("{", "{{").replace("}", "}}"), file, count)

    def _worded(self, count: object) -> str:
        text = self.text if self.count is None else self.text.format(count=count)
        return f"{self.file}: {text}" if self.file else text

    def __str__(self) -> str:
        return self._worded(self.count)

    def without_count(self) -> str:
        return self._worded("some")
