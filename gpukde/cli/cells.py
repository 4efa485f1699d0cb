"""SQL that turns a cell into a double: NaN if it is missing, infinity if it cannot be read.

Dates count microseconds from 1970, and times of day from midnight. Those are whole numbers, so a row that is exactly
one bandwidth away stays exactly there.
"""

import re
from typing import Literal, NamedTuple

from gpukde.cli.database import literal

Kind = Literal["number", "date", "clock"]

MISSING_LABELS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
MISSING = (*MISSING_LABELS, "nat", "none", "-", "–", ".", "?", "\\n")
GROUPING = "'’ \xa0\u202f\u2009"

TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
ZONE = r" ?(Z|UTC|[+-]\d\d(:?\d\d)?)"
THREE_PARTS = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
MONTH = "(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
NAMED_DATE = re.compile(rf"{MONTH}\w*\W+\d")
TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%b %Y", "%B %Y")
NUMBER_TYPES = re.compile(r"BOOLEAN|DOUBLE|FLOAT|DECIMAL\(.*\)|U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)")


class Reading(NamedTuple):
    """One way to read a column. ``expected`` finishes the sentence "the cell is not ..."."""

    kind: Kind
    sql: str
    expected: str


def typed_reading(cell: str, sql_type: str) -> Reading | None:
    """Return the reading of a column that is stored as numbers or times."""
    if NUMBER_TYPES.fullmatch(sql_type):
        return Reading("number", f"coalesce({cell}::DOUBLE, 'nan')", "a finite number")
    if re.fullmatch(r"DATE|TIME(STAMP[A-Z_ ]*)?", sql_type):
        cell += "::TIMESTAMPTZ" * sql_type.startswith("TIMESTAMPTZ")
        sql = f"CASE WHEN {cell} IS NULL THEN 'nan' ELSE coalesce(epoch_us({cell})::DOUBLE, 'inf') END"
        return Reading("clock" if sql_type == "TIME" else "date", sql, "a finite time")
    return None


def truth_reading(cell: str, example: str) -> Reading | None:
    """Return the reading as ones and zeros of a column of truth values like ``example``."""
    if example.strip().lower() not in ("true", "false"):
        return None
    sql = f"CASE lower(trim({cell})) WHEN 'true' THEN 1::DOUBLE WHEN 'false' THEN 0::DOUBLE END"
    return Reading("number", _or_missing(cell, sql), "true or false, as others in the column are")


def possible_marks(text: str) -> list[str]:
    plain = text.strip().replace("−", "-")
    return [mark for mark in ".," if re.fullmatch(_number_pattern(mark), plain)]


def number_reading(cell: str, mark: str | None, usual: str) -> Reading:
    """Return the reading under the decimal mark that cells have shown, if any. ``usual`` is the separator's own.

    ``1.234`` is a thousand only where the mark is the usual one, so that a stray cell cannot scale all the others.
    """
    point = (mark or ".") == "."
    other, text = "," if point else ".", f"replace(trim({cell}), '−', '-')"
    # DuckDB's cast takes underscores, and every point for a decimal one.
    barred = "_" if point and (mark or usual) == "." else "_."
    plain = " AND ".join(f"NOT contains({cell}, '{character}')" for character in barred)
    quick = cell if point else f"replace({cell}, ',', '.')"
    fits = f"regexp_full_match({text}, {literal(_number_pattern(mark or '.'))})"
    if mark is None:
        fits += f" AND NOT regexp_matches({cell}, '[,{'.' if usual == ',' else ''}]')"
    elif mark != usual:
        fits += rf" AND NOT regexp_full_match({text}, '[+-]?\d+\{other}\d+')"
    digits = f"replace(regexp_replace({text}, {literal(f'[{other}{GROUPING}]')}, '', 'g'), ',', '.')"
    attempts = ", ".join(f"CASE WHEN {a} THEN TRY_CAST({b} AS DOUBLE) END" for a, b in [(plain, quick), (fits, digits)])
    expected = "a finite number" + ("" if point else " with a decimal comma, as others in the file are")
    return Reading("number", _or_missing(cell, attempts), expected)


def time_readings(cell: str, example: str) -> list[Reading]:
    """Return the ways to read a column of times like ``example``: none if it is no time, two for 01/02/2024."""
    text, example = f"trim({cell})", example.strip()

    def reading(kind: Kind, time: str, expected: str) -> Reading:
        return Reading(kind, _or_missing(cell, f"epoch_us({time})::DOUBLE"), expected)

    if re.fullmatch(f"{TIME}( [APap][Mm])?", example):
        time = f"try_strptime({text}, {list(TIMES)})::TIME"
        return [reading("clock", f"coalesce({time}, CASE WHEN {text} LIKE '24:00%' THEN TIME '24:00' END)", "a time")]
    if re.match(r"\d{4}(-\d\d$|[-/.]\d\d?[-/.]\d\d?(?!\d))", example):
        dashed = rf"regexp_replace({text}, '^(\d{{4}})[/.](\d\d?)[/.]', '\1-\2-')"
        return [reading("date", _year_first(text if example[4] == "-" else dashed), f"a date like {example}")]
    if re.match(rf"{THREE_PARTS}(?!\d)", example):
        orders = {r"\3-\2-\1": "day", r"\3-\1-\2": "month"}
        both = [
            reading("date", _year_first(f"regexp_replace({text}, '^{THREE_PARTS}', '{order}')"), f"a {part}-first date")
            for order, part in orders.items()
        ]
        return both[:1] if "." in example[:3] else both
    if re.search(MONTH, example) and re.search(r"\d{4}", example):
        formats = [form for date in NAMED_MONTHS for form in _with_times(date)]
        time = rf"CASE WHEN regexp_matches({text}, '\d{{4}}') THEN try_strptime({text}, {formats}) END"
        return [reading("date", time, f"a date like {example}")]
    return []


def format_reading(cell: str, date_format: str) -> Reading:
    """Return the reading by a user's format. One without hours lets a time follow the date."""
    formats = [date_format] if re.search("%-?[HITXc]", date_format) else _with_times(date_format)
    time = f"try_strptime(trim({cell}), [{', '.join(map(literal, formats))}])"
    # %Y takes "24" for the year 24.
    sql = _or_missing(cell, f"CASE WHEN year({time}) >= 100 THEN epoch_us({time})::DOUBLE END")
    return Reading("date", sql, f"a date of the form {date_format}")


def _number_pattern(mark: str) -> str:
    """Thousands are set apart by spaces, apostrophes or the mark that is not the decimal one."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{',' if mark == '.' else '.'}{GROUPING}]\d{{3}})+)"
    return rf"[+-]?({whole}(\{mark}\d*)?|\{mark}\d+)([eE][+-]?\d+)?"


def _year_first(text: str) -> str:
    """DuckDB's casts alone would read 01-02-03 as the year 1, and PM as a time zone."""
    date = r"\d{4}-\d\d?-\d\d?"
    formats = ["%Y-%m", *_with_times("%Y-%m-%d")]
    return (
        f"CASE WHEN regexp_full_match({text}, '{date}([T ]{TIME})?') THEN TRY_CAST({text} AS TIMESTAMP) "
        f"WHEN regexp_full_match({text}, '{date}[T ]{TIME}{ZONE}') THEN "
        rf"make_timestamp(epoch_us(TRY_CAST(regexp_replace({text}, ' ([+Z-])', '\1') AS TIMESTAMPTZ))) "
        rf"WHEN regexp_matches({text}, '^\d{{4}}-') THEN try_strptime({text}, {formats}) END"
    )


def _with_times(date_format: str) -> list[str]:
    return [date_format, *(f"{date_format} {time}" for time in TIMES)]


def _or_missing(cell: str, attempts: str) -> str:
    missing = f"{cell} IS NULL OR lower(trim({cell})) IN ({', '.join(map(literal, MISSING))})"
    return f"coalesce({attempts}, CASE WHEN {missing} THEN 'nan'::DOUBLE ELSE 'inf'::DOUBLE END)"
