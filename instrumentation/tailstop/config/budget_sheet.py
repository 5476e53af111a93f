"""Budgets from a spreadsheet, saved as CSV in any of the ways that people and their programs save one."""

import csv
import io
import json
import re
import unicodedata
from decimal import Decimal

from tailstop.core.budgets import BACKSTOP, Budget
from tailstop.errors import TailstopError

MOST_BYTES = 1024 * 1024
MOST_FAULTS = 20

ID, CALLS, TOKENS, USD, HARD = COLUMNS = (
    "Deliverable_ID",
    "Expected_LLM_Calls",
    "Max_Tokens_Per_Call",
    "Cost_Ceiling_USD",
    "Hard_Stop_Flag",
)
# Other columns are passed over, but without these the budget would not be the one that the sheet describes.
SCOPE_HEADINGS = ("per", "every")
ON = {"true", "yes", "y", "t", "on", "1", "x", "hard", "stop", "✓", "✔", "wahr", "vrai", "verdadero", "ja", "oui"}
OFF = {"false", "no", "n", "f", "off", "0", "soft", "alert", "falsch", "faux", "falso", "nein", "non"}

DOLLARS = re.compile(r"^(?:US\$|USD|\$)|(?:US\$|USD|\$)$", re.IGNORECASE)
SPACERS = re.compile(r"[\s'\u2019]")
EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,500 is one and a half in Berlin

Row = tuple[int, dict[str, str]]


class SheetError(TailstopError):
    pass


def parse(data: bytes, name: str = "the sheet") -> list[Budget]:
    """One budget for each row, or an error that names every row at fault."""
    if len(data) > MOST_BYTES:
        raise SheetError(f"{name}: larger than the limit of {MOST_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SheetError(f"{name}: this is a workbook; save the sheet as CSV")
    rows, delimiter = _rows(data.decode(json.detect_encoding(data), errors="replace"), name)
    mark = _decimal_mark(rows) or ("." if delimiter == "," else "")
    budgets: dict[str, tuple[int, Budget]] = {}
    faults = []
    for line, cells in rows:
        try:
            _refuse_scope(cells)
            budget = _budget(cells, mark)
            first_line, first = budgets.setdefault(budget.name, (line, budget))
            if first != budget:
                raise ValueError(f'{ID} "{budget.name}" is also in row {first_line}, with other figures')
        except ValueError as error:
            faults.append(f"{name}: row {line}: {error}")
    if faults:
        more = [f"and {len(faults) - MOST_FAULTS} more"] if len(faults) > MOST_FAULTS else []
        raise SheetError("\n".join(faults[:MOST_FAULTS] + more))
    if not budgets:
        raise SheetError(f"{name}: there is no row under the header")
    return [budget for _, budget in budgets.values()]


def _refuse_scope(cells: dict[str, str]) -> None:
    for heading, cell in cells.items():
        if _plain(heading) in SCOPE_HEADINGS and cell.lower() not in ("", "run"):
            raise ValueError(f'{heading} is "{cell}", but a sheet gives only budgets for one run; write it in the file')


def _plain(heading: str) -> str:
    return re.sub(r"[^a-z]", "", heading.lower())


def _rows(text: str, name: str) -> tuple[list[Row], str]:
    """The rows under the header, by column. The delimiter is the one that makes a header appear."""
    known = {_plain(column): column for column in COLUMNS}
    for delimiter in ",;\t|":
        try:
            table = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise SheetError(f"{name}: not CSV: {error}") from None
        for start, cells in enumerate(table, 1):
            header = [known.get(_plain(cell), cell.strip()) for cell in cells]
            if ID not in header or len(cells) < 2:
                continue
            for column in COLUMNS:
                if header.count(column) != 1:
                    trouble = "is there twice" if column in header else "is missing"
                    raise SheetError(f"{name}: row {start}: the column {column} {trouble}")
            body = [(line, row) for line, row in enumerate(table[start:], start + 1) if row != cells]
            return [(line, _by_column(header, row)) for line, row in body if "".join(row).strip()], delimiter
    raise SheetError(f"{name}: no row is a header with the columns {', '.join(COLUMNS)}")


def _by_column(header: list[str], row: list[str]) -> dict[str, str]:
    """Cells past the header's end go under the empty name."""
    cells = {column: cell.strip() for column, cell in zip(header, row + [""] * len(header), strict=False)}
    width = max(position for position, column in enumerate(header, 1) if column)
    return cells | {"": "".join(row[width:]).strip()}


def _bare(cell: str) -> str:
    return DOLLARS.sub("", SPACERS.sub("", unicodedata.normalize("NFKC", cell)))


def _decimal_mark(rows: list[Row]) -> str:
    """The mark that the sheet's own dollar amounts show it to use, if they agree."""
    amounts = (_bare(cells[USD]) for _, cells in rows)
    marks = {found[1] for text in amounts if (found := re.search(r"([.,])\d+$", text)) and _is_decimal(text, found[1])}
    return marks.pop() if len(marks) == 1 else ""


def _is_decimal(text: str, mark: str) -> bool:
    return text.count(mark) == 1 and not EITHER_WAY.fullmatch(text)


def _number(column: str, cell: str, mark: str) -> Decimal | None:
    if not cell:
        return None
    text = _bare(cell) if column == USD else SPACERS.sub("", unicodedata.normalize("NFKC", cell))
    last = next((char for char in reversed(text) if char in ".,"), "")
    if EITHER_WAY.fullmatch(text):
        if column == USD and not mark:
            raise ValueError(f'{column} "{cell}" could be read two ways; write it with two decimals or with none')
        decimal = last == mark and (column == USD or text.endswith("000"))
    else:
        decimal = bool(last) and _is_decimal(text, last)
    whole, fraction = text.rsplit(last, 1) if decimal else (text, "0")
    grouped = re.fullmatch(r"\d*|[1-9]\d{0,2}(?:([.,])\d{2,3})?(?:\1\d{2,3})*(?<=\d{3})", whole, re.ASCII)
    if not grouped or not re.fullmatch(r"\d+(?:[eE][-+]?\d{1,2})?", fraction, re.ASCII) or not text.strip(".,"):
        kind = "an amount of dollars" if column == USD else "a whole number"
        raise ValueError(f'{column} "{cell}" is not {kind} of zero or more')
    number = Decimal(f"{re.sub('[.,]', '', whole)}.{fraction}")
    if number > 10**9:
        raise ValueError(f'{column} "{cell}" is over the limit of 1,000,000,000')
    if column != USD and number != int(number):
        raise ValueError(f'{column} "{cell}" is not a whole number')
    return number


def _budget(cells: dict[str, str], mark: str) -> Budget:
    deliverable, flag = cells[ID], cells[HARD].casefold()
    if cells[""]:
        raise ValueError("it has more cells than the header; put quotes around a number that holds a comma")
    if not deliverable:
        raise ValueError(f"{ID} is empty")
    if "\ufffd" in deliverable:
        raise ValueError(f'{ID} "{deliverable}" is not UTF-8 text; save the sheet as "CSV UTF-8"')
    if len(deliverable) > 200 or re.search(r"[\x00-\x1f\x7f]", deliverable) or deliverable == BACKSTOP:
        raise ValueError(f"{ID} {deliverable[:40]!r} cannot name a budget")
    calls, tokens, usd = (_number(column, cells[column], mark) for column in (CALLS, TOKENS, USD))
    if usd is None:
        raise ValueError(f'{USD} is empty for "{deliverable}"')
    if tokens == 0:
        raise ValueError(f"{TOKENS} is 0; leave it empty for no cap")
    if flag not in ON | OFF:
        raise ValueError(f"{HARD} is {f'{cells[HARD]!r}' if flag else 'empty'}; write yes or no")
    return Budget(
        name=deliverable,
        deliverable=deliverable,
        max_usd=float(usd),
        max_output_tokens=None if tokens is None else int(tokens),
        expected_steps=None if calls is None else int(calls),
        then="stop" if flag in ON else "alert",
    )
