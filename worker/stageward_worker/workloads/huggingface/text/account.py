"""The accounting of a job's data: what is trained on, and what is left out by which rule."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from stageward.wording import first_few


@dataclass
class RowCounts:
    """Counts of what was read and left out. They are stored in the token cache under these field names."""

    files: dict[str, int] = field(default_factory=dict)
    """How many documents each file or dataset has given."""
    layouts: Counter[str] = field(default_factory=Counter)
    """How many documents have been made from each set of columns."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How many rows have been left out for each cause."""
    unused_columns: Counter[str] = field(default_factory=Counter)
    """In how many rows each unused column has a value."""


@dataclass(frozen=True)
class Account:
    """The accounting of one setting, `text` or `eval_text`. Lengths and counts are in tokens."""

    setting: str
    files: dict[str, int]
    files_left_out: dict[str, str]
    """Why each of these files was left out."""
    rows: int
    rows_left_out: dict[str, int]
    layouts: dict[str, int]
    unused_columns: list[str]
    tokens: int
    counted_tokens: int
    """How many tokens count in the loss, after long conversations have been cut off."""
    shortest: int
    median: int
    longest: int
    sequence_length: int
    rows_cut_off: int
    examples: int
    held_out: int = 0
    """How many of the last examples are evaluated on, and not trained on."""

    def summary(self) -> str:
        sentences = [
            f"{self.setting}: {self.rows:,} rows of {first_few(Path(name).name for name in self.files)}, "
            f"{self.shortest:,} to {self.longest:,} tokens long.",
            f"{self.counted_tokens:,} of their {self.tokens:,} tokens count, in {self.examples:,} examples of up to "
            f"{self.sequence_length:,}.",
        ]
        if self.held_out:
            sentences.append(f"The last {self.held_out:,} are held out for eval.")
        left_out = [Path(name).name for name in self.files_left_out]
        left_out += [f"{count:,} rows ({cause})" for cause, count in self.rows_left_out.items()]
        if left_out:
            sentences.append(f"Left out: {first_few(left_out)}.")
        if self.unused_columns:
            sentences.append(f"Columns that are not used: {first_few(self.unused_columns, 10)}.")
        return " ".join(sentences)

    def table(self) -> list[tuple[str, str]]:
        """Return the whole accounting, as a heading and a text for each line."""
        return [
            *(("Read", f"{name}: {rows:,} rows") for name, rows in self.files.items()),
            *(("Left out", f"{name}: {cause}") for name, cause in self.files_left_out.items()),
            *(("Rows", f"{count:,} from {layout}") for layout, count in self.layouts.items()),
            *(("Rows left out", f"{count:,}: {cause}") for cause, count in self.rows_left_out.items()),
            ("Columns not used", ", ".join(self.unused_columns) or "none"),
            ("Lengths", f"{self.shortest:,} to {self.longest:,} tokens, with a median of {self.median:,}"),
            ("Examples", f"{self.examples:,} of up to {self.sequence_length:,} tokens"),
            ("Held out for eval", f"the last {self.held_out:,} examples" if self.held_out else "none"),
            ("Rows cut off", f"{self.rows_cut_off:,}"),
            ("Counted tokens", f"{self.counted_tokens:,} of {self.tokens:,}"),
        ]
