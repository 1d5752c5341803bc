"""Detects numbers and timestamps in formats that the parsers do not support.

As categories, nearly all such values would be unseen at prediction time, and the model would silently lose
the column. The checks apply only to columns with many distinct values, all of which must have one form.
"""

import re
from typing import Any

from fastneighbors.core.columns.text import TextError, is_missing_marker

_MIN_DISTINCT_VALUES = 50
# A suffix that starts with "." or has "@" or "_" is more likely part of a file name or an address.
_AFFIXED_NUMBER = re.compile(
    r"(?P<prefix>[^0-9]{0,6})"
    r"(?P<number>(?>[1-9][0-9]{0,2}(?:,[0-9]{3})+|[1-9][0-9]*|0)(?:\.[0-9]+)?+)"
    r"(?P<suffix>(?:[^0-9.@_][^@_]{0,11})?)"
)
_TIMESTAMP = re.compile(
    # A date, and then hours, minutes and seconds.
    r"(?:[A-Za-z]{3} [A-Za-z]{3} )?[0-9][-/:.0-9A-Za-z ]{5,11}[-_ :T][0-2][0-9]([:.])[0-5][0-9]\1[0-5][0-9]\b"
    r"|(?:19|20)[0-9]{2}[01][0-9][0-3][0-9]_[0-2][0-9][0-5][0-9][0-5][0-9]$"
    r"|-?P[0-9]+DT[0-9]+H"  # an ISO 8601 duration
)


def check_unsupported_formats(values: list[Any]) -> None:
    """Raise `TextError` if the distinct `values`, which no parser accepts, are numbers or timestamps."""
    if len(values) < _MIN_DISTINCT_VALUES:
        return
    if timestamps := _match_all(_TIMESTAMP, values, is_prefix=True):
        raise TextError(
            timestamps[0].string,
            "which looks like a time in an unsupported format. Convert the column with "
            "pandas.to_datetime(column, format=...) or pandas.to_timedelta(column).",
        )
    matches = _match_all(_AFFIXED_NUMBER, values, is_prefix=False)
    if len({match.group("prefix", "suffix") for match in matches}) != 1:
        return
    prefix, suffix = matches[0].group("prefix", "suffix")
    has_separators = 2 * sum(not match["number"].isdigit() for match in matches) > len(matches)
    has_varying_width = len({len(match["number"]) for match in matches}) > 1
    # Ids such as "user17" have a prefix too, so a prefix requires both signs of a quantity.
    is_quantity = has_separators and has_varying_width if prefix else has_separators or has_varying_width
    if is_quantity and (prefix or suffix):
        raise TextError(
            matches[0].string,
            "which looks like a number with an unknown unit. Convert the column with pandas.to_numeric("
            f"column.str.removeprefix({prefix!r}).str.removesuffix({suffix!r}).str.replace(',', '')).",
        )


def _match_all(pattern: re.Pattern[str], values: list[Any], is_prefix: bool) -> list[re.Match[str]]:
    """Return the match of each value other than a missing marker, or [] if any value does not match."""
    match_text = pattern.match if is_prefix else pattern.fullmatch
    matches = []
    for value in values:
        if isinstance(value, str) and (match := match_text(value)):
            matches.append(match)
        elif not is_missing_marker(value):
            return []
    return matches
