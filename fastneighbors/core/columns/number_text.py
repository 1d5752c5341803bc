"""Numbers written as text: separators, currencies, units and accounting negatives."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.columns.text import (
    MAX_UNPARSED_VALUES,
    MIN_VALUES_TO_REJECT,
    TextError,
    is_missing_marker,
    normalize_spaces,
    parse_true_false,
)

_MAX_UNPARSED_FRACTION = 0.2
_MIN_CODE_DIGITS = 5
_CURRENCY = (
    r"(?:[A-Z]{0,2}[$£¥\u20a0-\u20c0฿]|(?:USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|INR|BRL|MXN|SEK|NOK|DKK|PLN"
    r"|CZK|HUF|RUB|TRY|ZAR|KRW|SGD|HKD|AED)|(?:Rs\.?|Rp|kr\.?|Fr\.|RM|R|zł)(?= ))"
)
_NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])? ?(?P<prefix>{_CURRENCY})? ?(?P<inner>[-+(])?"
    r"(?P<digits>[.,]?[0-9]++(?:[.,' ][0-9]++)*+\.?)(?P<exponent>[eE][-+]?[0-9]++)?(?P<close>\))?"
    r"(?P<space> )?(?P<suffix>(?:[^-+ 0-9.,()'/:]|/(?=[a-z]{2}))[^- 0-9,()]{0,11}"
    r"(?: ?[a-z]{2,6}|(?<=m)[23])?)?(?P<end>[-)])?"
)
_IPV4_ADDRESS = re.compile(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}")  # Some of these parse as grouped digits.
_ACCOUNTING_ZERO = re.compile(rf"({_CURRENCY}) ?-|- ?({_CURRENCY})")
_GROUPED_DIGITS = {
    mark: re.compile(
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?P<group>[{group}' ])(?:[0-9]{{3}}(?P=group))*[0-9]{{3}}{lakhs})"
        rf"(?:[{mark}][0-9]*)?"
    )
    for mark, group, lakhs in [(".", ",", r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"), (",", ".", "")]
}
_PUNCTUATION = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")
_REMOVE_SEPARATORS = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_DECIMAL_POINT_CURRENCIES = frozenset(["$", "us$", "£", "¥", "₹", "usd", "gbp"])
# With one of these, a bare number has two readings: 12% is 12 or 0.12.
_SCALE_UNITS = frozenset(["%", "‰", "k", "M", "b", "bn", "mn", "thousand", "million", "billion"])
# Any other suffix must follow a space or a fraction, so that codes such as "3B" stay categories.
_KNOWN_UNIT = re.compile(
    rf"{_CURRENCY}|[%‰¢°℃円元gmshxkK\x22]|°[CF]"
    r"|(?i:[mk]g|lbs?|oz|[mck]m[23²³]?|m[23²³]|mi|ft|in|sq ?ft|[mcd]l"
    r"|ms|secs?|mins?|hrs?|hours?|days?|weeks?|months?|yrs?|years?|[kmgt]b|[kmg]?hz|[km]wh?|km/h|mph|m/s|px"
    r"|k?cal|hp|cc|rpm|pcs|usd|eur|gbp|kr|zł)"
)
_CASE_SENSITIVE_UNITS = frozenset(["M", "MW", "MWh", "MV", "Mb", "Gb"])


class NumberFormat(NamedTuple):
    """The format of a column's training text. The default is that of a column of plain numbers."""

    decimal_mark: str | None = None  # "." or ",", or None if no value showed it.
    unit: str = ""  # The normalized currency and unit.
    has_point_groups: bool = False  # Whether it had text such as "1.234" for 1234, which CSV readers misread.


class _Token(NamedTuple):
    """One value, split into its parts."""

    text: Any  # The original str or bytes.
    digits: str  # The digits with their separators.
    readings: dict[str, float]  # The value under each decimal mark with which the digits are valid.
    prefix: str  # The normalized currency before the digits.
    suffix: str  # The normalized unit after the digits.
    is_known_unit: bool  # Whether the suffix is empty or matches `_KNOWN_UNIT`.
    is_literal: bool  # Whether `float` accepts the text.

    @property
    def unit(self) -> str:
        return f"{self.prefix} {self.suffix}".strip()

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.readings.values())) > 1


def infer_number_format(values: list[Any], digits_are_codes: bool) -> NumberFormat | None:
    """Return the format of a column's distinct `values`, or None if they are categories.

    The result does not depend on their order. Raises `TextError` if they are numbers with no single reading.
    """
    tokens: list[_Token] = []
    unparsed = []
    marker_count = 0
    texts = [value for value in values if isinstance(value, str | bytes)]
    is_mixed = len(texts) < len(values)
    is_text_column = digits_are_codes and not is_mixed
    if is_text_column and all(text.strip().isdigit() for text in texts):
        return None
    max_unparsed = max(MAX_UNPARSED_VALUES, _MAX_UNPARSED_FRACTION * len(values))
    for text in texts:
        if token := _parse_token(text):
            tokens.append(token)
        elif is_missing_marker(text):
            marker_count += 1
        else:
            unparsed.append(text)
            if len(unparsed) > max_unparsed:
                return None
    integers = [token for token in tokens if token.is_literal and token.digits.isdigit()]
    if not (tokens or is_mixed) or (len(unparsed) > MAX_UNPARSED_VALUES and 2 * len(integers) > len(tokens)):
        return None
    are_integers = len(integers) == len(tokens) and not is_mixed
    if (are_integers or unparsed) and any(map(_is_identifier, integers)):
        return None
    if not is_mixed and all(token.digits.isdigit() and str(token.text).endswith("-") for token in tokens):
        return None  # open ranges, such as the age group "50-"
    digit_counts = {len(token.digits) for token in tokens}
    may_be_codes = (
        is_text_column and are_integers and len(digit_counts) == 1 and min(digit_counts) >= _MIN_CODE_DIGITS
    )
    if unparsed and (may_be_codes or all(_IPV4_ADDRESS.fullmatch(str(text)) for text in unparsed)):
        return None
    is_large = is_mixed or len(tokens) >= MIN_VALUES_TO_REJECT
    try:
        if unparsed:
            raise _make_parse_error(min(unparsed, key=str))
        unit = _infer_unit(tokens)
    except TextError:
        # Addresses and names have many different words after the number.
        if (
            is_large
            and len({token.unit for token in tokens if not token.is_known_unit}) <= MAX_UNPARSED_VALUES
        ):
            raise
        return None
    if may_be_codes and is_large and marker_count:
        raise TextError(
            next(filter(is_missing_marker, texts)),
            f"among digits such as {tokens[0].text!r}, which may be numbers or codes. If they are numbers, "
            "convert the column with pandas.to_numeric(column, errors='coerce').",
        )
    mark = _infer_decimal_mark(tokens)
    if is_text_column and (pair := _find_trailing_zero_pair(tokens, mark or ".")):
        if not is_large:
            return None
        raise TextError(
            pair[0],
            f"and also {pair[1]!r}, which are equal as numbers but distinct as codes or versions. If they "
            "are numbers, convert the column to a numeric dtype.",
        )
    if mark != "," and all(token.is_literal for token in tokens):
        return NumberFormat()
    has_point_groups = mark == "," and any(token.is_literal and token.is_ambiguous for token in tokens)
    return NumberFormat(decimal_mark=mark, unit=unit, has_point_groups=has_point_groups)


def parse_numbers(texts: list[Any], number_format: NumberFormat) -> list[float]:
    """Return the number for each text, or NaN for a missing marker.

    A reading depends only on its text and on `number_format`. Other texts can only cause a `TextError`.
    """
    numbers = []
    tokens = []
    for text in texts:
        if token := _parse_token(text):
            _check_unit(token, number_format.unit)
            numbers.append(_select_reading(token, number_format.decimal_mark))
            tokens.append(token)
        elif is_missing_marker(text):
            numbers.append(math.nan)
        elif (flag := parse_true_false(text)) is not None:
            numbers.append(float(flag))
        else:
            raise _make_parse_error(text)
    _find_single_unit(tokens)
    if not number_format.decimal_mark and any("." not in token.readings for token in tokens):
        # Beside "12,5", the point of "1.234" is no longer known to be a decimal point.
        for token in tokens:
            if token.is_ambiguous:
                raise _make_ambiguity_error(token)
    return numbers


def check_plain_numbers(values: Array, number_format: NumberFormat) -> None:
    """Raise `TextError` if a number has two readings in a column that was text in training."""
    if is_scaled_unit(number_format.unit) and len(nonzero := values[np.abs(values) > 0]):
        raise _make_scale_error(nonzero.item(0), number_format.unit)
    if number_format.has_point_groups and values.dtype.kind == "f":
        small = values[(np.abs(values) >= 1) & (np.abs(values) < 1000)]
        if len(suspects := small[small == small.round(3)]):
            raise TextError(
                suspects[0].item(),
                f"which may be the text '{suspects[0]:.3f}' misread: in training, '.' separated "
                "thousands. Pass the column as text, as with pandas.read_csv(..., dtype=str).",
            )


def _parse_token(text: str | bytes) -> _Token | None:
    normalized = normalize_spaces(text)
    if not normalized.isascii():
        normalized = normalized.translate(_PUNCTUATION)
    if not (match := _NUMBER.fullmatch(normalized)):
        if zero := _ACCOUNTING_ZERO.fullmatch(normalized):
            return _parse_token(f"{zero[1] or ''} 0 {zero[2] or ''}")
        if normalized.lower() in ("inf", "+inf", "-inf", "infinity", "+infinity", "-infinity"):
            return _Token(
                text=text,
                digits="",
                readings=dict.fromkeys(".,", float(normalized)),
                prefix="",
                suffix="",
                is_known_unit=True,
                is_literal=True,
            )
        return None
    opening, sign, prefix, inner, digits, exponent, closing, space, suffix, end = match.groups("")
    signs = opening + sign + inner + closing + end
    if signs not in ("", "+", "-", "()"):
        return None
    is_known_unit = not suffix or bool(_KNOWN_UNIT.fullmatch(suffix))
    if not (is_known_unit or space or prefix) and digits.isdigit():
        return None
    if exponent[1:].isdigit() and digits.isdigit():  # "12E3" is a code; programs write "12E+3".
        return None
    factor = -1 if signs in ("-", "()") else 1
    readings = {
        mark: factor * float(digits.translate(_REMOVE_SEPARATORS[mark]) + exponent)
        for mark, pattern in _GROUPED_DIGITS.items()
        if pattern.fullmatch(digits)
    }
    if not readings:
        return None
    is_literal = signs == sign and not (prefix or suffix) and digits.replace(".", "", 1).isdigit()
    return _Token(
        text=text,
        digits=digits,
        readings=readings,
        prefix=prefix.casefold(),
        suffix=_normalize_unit(suffix),
        is_known_unit=is_known_unit,
        is_literal=is_literal,
    )


def _normalize_unit(unit: str) -> str:
    if unit in _CASE_SENSITIVE_UNITS:
        return unit
    unit = unit.casefold().rstrip(".")
    return unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit


def _is_identifier(token: _Token) -> bool:
    """Whether an integer has a leading zero, as a postal code does, or more digits than float64 keeps."""
    return (len(token.digits) > 1 and token.digits[0] == "0") or abs(token.readings["."]) >= 2**53


def is_scaled_unit(unit: str) -> bool:
    """Whether `unit` is a factor, such as "%", with which a plain number has two readings."""
    return unit.rpartition(" ")[2] in _SCALE_UNITS


def _find_single_unit(tokens: list[_Token]) -> _Token | None:
    """Return a token with the only unit among `tokens`, if they have a unit."""
    examples = {token.unit: token for token in tokens if token.prefix or token.suffix}
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise TextError(
            first.text, f"whose unit differs from that of {second.text!r}. Convert them to one unit."
        )
    return next(iter(examples.values()), None)


def _infer_unit(tokens: list[_Token]) -> str:
    if not (example := _find_single_unit(tokens)):
        return ""
    if is_scaled_unit(example.unit) or not example.is_known_unit:
        for token in tokens:
            if not token.unit and any(token.readings.values()):
                raise TextError(
                    token.text, f"which lacks the unit of {example.text!r}. Convert them to one unit."
                )
    return example.unit


def _check_unit(token: _Token, unit: str) -> None:
    if token.unit == unit or not any(token.readings.values()):
        return
    if unit and token.unit:
        raise TextError(token.text, f"but in training its unit was {unit!r}. Convert it to that unit.")
    if is_scaled_unit(unit):
        raise _make_scale_error(token.text, unit)
    if is_scaled_unit(token.unit) or not token.is_known_unit:
        raise TextError(
            token.text,
            f"but in training it held numbers without {token.suffix!r}. Convert it to numbers on the "
            "scale of the training column.",
        )


def _infer_decimal_mark(tokens: list[_Token]) -> str | None:
    evidence = {mark: token for token in tokens if len(token.readings) == 1 for mark in token.readings}
    if len(evidence) > 1:
        raise TextError(
            evidence[","].text,
            f"whose decimal mark differs from that of {evidence['.'].text!r}. Write them with one "
            "decimal mark.",
        )
    if evidence:
        return next(iter(evidence))
    if not (ambiguous := [token for token in tokens if token.is_ambiguous]):
        return None
    if len(separators := {token.digits[-4] for token in ambiguous}) > 1:
        raise _make_ambiguity_error(ambiguous[0])
    # A fixed three decimals would not give "987", and trimmed decimals would not give "1,230".
    has_integer = any(token.digits.isdigit() and token.readings["."] for token in tokens)
    if has_integer and any(token.digits.endswith("0") for token in ambiguous):
        return "," if separators == {"."} else "."
    for token in ambiguous:
        _select_reading(token, None)
    return "."


def _find_trailing_zero_pair(tokens: list[_Token], decimal_mark: str) -> tuple[Any, Any] | None:
    """Return two texts such as "3.1" and "3.10". One program does not write a number in both ways."""
    token_by_key: dict[tuple[str, float], _Token] = {}
    for token in tokens:
        if decimal_mark in token.digits and decimal_mark in token.readings and not token.unit:
            other = token_by_key.setdefault((token.digits.rstrip("0"), token.readings[decimal_mark]), token)
            if other.digits != token.digits:
                return other.text, token.text
    return None


def _select_reading(token: _Token, decimal_mark: str | None) -> float:
    if decimal_mark in token.readings:
        return token.readings[decimal_mark]
    if not token.is_ambiguous:
        return next(iter(token.readings.values()))
    if token.is_literal or token.prefix in _DECIMAL_POINT_CURRENCIES:
        return token.readings["."]
    raise _make_ambiguity_error(token)


def _make_parse_error(text: Any) -> TextError:
    return TextError(
        text, "which is not a number. Correct that value, or replace it with None if it is missing."
    )


def _make_scale_error(value: Any, unit: str) -> TextError:
    return TextError(
        value,
        f"but in training it held text with {unit!r}, so its scale is unknown. Write it as text with "
        f"{unit!r}.",
    )


def _make_ambiguity_error(token: _Token) -> TextError:
    match = _NUMBER.fullmatch(normalize_spaces(token.text).translate(_PUNCTUATION))
    if match and token.unit:
        # pandas.read_csv does not parse a value with a unit, whatever its options.
        units = filter(None, match.group("prefix", "suffix"))
        stripped = "column" + "".join(f".str.replace({unit!r}, '')" for unit in units) + ".str.strip()"
        remedy = (
            f"Convert the column with pandas.to_numeric({stripped}.str.replace(',', '')) for the first, or "
            f"pandas.to_numeric({stripped}.str.replace('.', '').str.replace(',', '.')) for the second."
        )
    else:
        remedy = (
            "Read the column as numbers: pass thousands=',' to pandas.read_csv for the first, or decimal=',' "
            "and thousands='.' for the second."
        )
    return TextError(
        token.text,
        f"which is {token.readings['.']:g} with a decimal point and {token.readings[',']:g} with a decimal "
        f"comma. {remedy}",
    )
