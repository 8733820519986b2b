"""Reads a MovieLens ratings file, as published or as a spreadsheet saves it."""

import csv
import io
import math
import re
from pathlib import Path

import charset_normalizer
import clevercsv

COLUMNS = ("userId", "movieId", "rating")
_MOST_TITLE_LINES = 100
_MOST_HEADER_LENGTH = 10_000
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*")


class RatingsError(ValueError):
    """The file cannot be read as ratings. The message says where and why."""


def read_ratings(path: Path) -> list[tuple[int, int, float]]:
    """`(user, movie, rating)` for each row."""
    lines = io.StringIO(_read_text(path), newline=None).readlines()
    first, delimiter, positions = _find_header(path, lines)
    reader, ratings = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True), []
    try:
        header = next(reader)
        for row in reader:
            if not "".join(row).strip(" \t\x1a\0") or row == header:
                continue
            if "".join(row[len(header) :]).strip():
                raise ValueError(f"it has {len(row)} fields, and the header has {len(header)}")
            user, movie, rating = (row[position].strip() if position < len(row) else "" for position in positions)
            ratings.append((_id("userId", user), _id("movieId", movie), _rating(rating)))
    except (ValueError, csv.Error) as error:
        raise RatingsError(f"{path}, line {first + reader.line_num}: {error}. Fix or delete that line.") from None
    return ratings


def _read_text(path: Path) -> str:
    try:
        return str(charset_normalizer.from_path(path).best())
    except OSError as error:
        raise RatingsError(f"Cannot read {path}: {error.strerror}. Give the path of ratings.csv.") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    """The header's line, its delimiter, and the position of each of COLUMNS."""
    wanted, missing = [column.lower() for column in COLUMNS], list(COLUMNS)
    for number, line in enumerate(line[:_MOST_HEADER_LENGTH] for line in lines[:_MOST_TITLE_LINES]):
        # From this line alone, as titles above it and decimal commas below it would mislead.
        dialect = clevercsv.Detector().detect(line, delimiters=",;\t|")
        delimiter = (dialect and dialect.delimiter) or ","
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
        if all(names.count(name) == 1 for name in wanted):
            return number, delimiter, [names.index(name) for name in wanted]
        missing = min(missing, [column for column in COLUMNS if column.lower() not in names], key=len)
    problem = f"has no column {', '.join(missing)}" if missing else "has one of them twice"
    raise RatingsError(f"{path} needs a header line with the columns {', '.join(COLUMNS)}, but {problem}.")


def _id(column: str, text: str) -> int:
    digits = re.sub(r"[,.]0{1,2}$", "", text)
    if _GROUPED.fullmatch(digits):  # an id is whole, so 1.029 and 1,029 can only be 1029
        digits = re.sub(r"\D", "", digits)
    if not digits.isdecimal() or len(digits) > 18:
        raise ValueError(f"{column} is {text!r}, not a whole number")
    return int(digits)


def _rating(text: str) -> float:
    try:
        rating = float(text.replace(",", "."))
    except ValueError:
        rating = math.nan
    if not 0 <= rating <= 5:
        raise ValueError(f"rating is {text!r}, not a number from 0 to 5")
    return rating
