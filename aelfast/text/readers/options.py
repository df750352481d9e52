"""What a user can say about how files are read."""

from dataclasses import dataclass

from aelfast.errors import UserError

FORMATS = ("tsv", "csv", "json", "yaml", "parquet", "conversations", "turns", "parallel")


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    format: str | None = None  # found from each file's name and first lines if None
    query_column: str | None = None  # a name, or a number from 1
    response_column: str | None = None
    check: bool = True  # whether to refuse pairs that do not look like dialogue

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UserError(f"--format is {self.format!r}; choose from {', '.join(FORMATS)}")

    @property
    def chosen(self) -> bool:
        return bool(self.query_column or self.response_column)
