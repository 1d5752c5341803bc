"""Spellings of missing values and booleans, and what the number and time parsers share."""

import unicodedata
from typing import Any

# Fewer distinct values than this lose little as categories, so they are not rejected for a parse error.
MIN_VALUES_TO_REJECT = 12
MAX_UNPARSED_VALUES = 5

# They count as missing only in a column of numbers, times or booleans: "NA" is also a country code.
_MISSING_MARKERS = frozenset(
    [
        *("na", "n/a", "n.a", "n.a.", "n.d.", "nan", "-nan", "nat", "<na>", "null", "(null)", "\\n", "none"),
        *("nil", "missing", "unknown", "not available", "not applicable", "no data", "(blank)", "undefined"),
        *("#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    ]
)
_MISSING_PUNCTUATION = "-?.*_ \N{EN DASH}\N{EM DASH}\N{MINUS SIGN}"
_TRUE_FALSE = {"true": True, "false": False}
_BOOLEAN_FAMILIES = (
    _TRUE_FALSE | {"t": True, "f": False},
    {"yes": True, "no": False, "y": True, "n": False},
    {"on": True, "off": False},
)
BOOLEAN_WORDS = {word: value for family in _BOOLEAN_FAMILIES for word, value in family.items()}
_ZERO_WIDTH = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\u200e\u200f"))


class TextError(ValueError):
    """Text with no reading, or with two. The caller adds the name of the column."""

    def __init__(self, value: Any, reason: str) -> None:
        super().__init__(f"holds {'the text ' * isinstance(value, str)}{value!r}, {reason}")
        self.value = value


def normalize_spaces(text: str | bytes) -> str:
    """Return `text` without surrounding whitespace, and with each inner run of it as one space."""
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return " ".join((text if text.isascii() else text.translate(_ZERO_WIDTH)).split())


def normalize_text(text: str | bytes) -> str:
    """Return `text` without differences of whitespace, letter case or Unicode composition."""
    return unicodedata.normalize("NFD", normalize_spaces(text)).casefold()


def is_missing_marker(value: Any) -> bool:
    if not isinstance(value, str | bytes):
        return False
    text = normalize_text(value)
    return text in _MISSING_MARKERS or not text.strip(_MISSING_PUNCTUATION)


def parse_true_false(text: str | bytes) -> bool | None:
    return _TRUE_FALSE.get(normalize_text(text))


def is_boolean_text(values: list[Any]) -> bool:
    """Whether the distinct `values` spell booleans. A consistent "yes" and "no" are left as categories."""
    words = []
    for value in values:
        if (word := normalize_text(value if isinstance(value, bytes) else str(value))) in BOOLEAN_WORDS:
            words.append(word)
        elif not is_missing_marker(value):
            return False
    if words and set(words) <= _TRUE_FALSE.keys():
        return True
    has_both = len({BOOLEAN_WORDS[word] for word in words}) == 2
    return has_both and len(words) > 2 and any(set(words) <= family.keys() for family in _BOOLEAN_FAMILIES)
