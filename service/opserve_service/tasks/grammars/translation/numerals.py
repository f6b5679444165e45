"""The numerals of a range of numbers, as a terminal. All arithmetic is exact."""

import json
import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

_INTEGER = "(0|[1-9][0-9]*)"
_ANY = rf"/-?{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-2]?[0-9]{{1,2}})?/"
_MAX_EXPONENT = 299
_PLACES = 20  # after the point, or after the zeros that a bound has there
_MAX_LISTED = 2001
# llguidance follows a remainder digit by digit, in time and memory that grow with the divisor. Its bounds are floats.
_MAX_DIVISOR, _MAX_EXACT = 4096, 2**53


class Bound(NamedTuple):
    value: float
    is_exclusive: bool


class Range:
    def __init__(self, lower: list[Bound], upper: list[Bound], divisors: list[float]) -> None:
        self._step = reduce(_common_multiple, map(_exact, divisors)) if divisors else None
        self._low = max((self._closed(bound, 1) for bound in lower), default=None)
        self._high = min((self._closed(bound, -1) for bound in upper), default=None)
        bounds = [abs(_exact(bound.value)) for bound in lower + upper if bound.value]
        self._places = _PLACES + max([0, *(len(str(1 // bound)) - 1 for bound in bounds)])

    def _closed(self, bound: Bound, inward: int) -> Fraction:
        value = _exact(bound.value)
        if self._step:
            steps = inward * value / self._step
            return inward * (math.floor(steps) + 1 if bound.is_exclusive else math.ceil(steps)) * self._step
        if abs(value) >= sys.float_info.max or not (bound.is_exclusive or abs(value) > _MAX_EXACT):
            return value + inward * bound.is_exclusive
        # A client rounds to a float, which must not land on the bound or past it.
        if not bound.is_exclusive and value == _exact(float(value)):
            return value
        return _exact(math.nextafter(float(value), inward * math.inf))

    def terminal(self) -> str | None:
        """None if the range is empty. A `%json` is no terminal to llguidance, but may stand wherever a rule may."""
        low, high, step = self._low, self._high, self._step
        if low is not None and high is not None and low > high:
            return None
        if step is None:
            return _ANY if low is None and high is None else self._between(self._places, has_exponents=True)
        if step == 1:
            return self._between(0)
        return self._multiples(step)

    def _multiples(self, step: Fraction) -> str:
        low, high, places = self._low, self._high, _places(step)
        if step * 10**places == 1:
            return f"{self._between(places)}"
        if step.numerator == 1 and step.denominator <= _MAX_LISTED:
            fractions = "|".join(_numeral(step * n)[2:] for n in range(1, step.denominator))
            return rf"{self._between(places)} & /-?[0-9]+(\.(0|{fractions})0*)?/"
        if not places and (low is None or high is None or (high - low) / step >= _MAX_LISTED):
            for digits in range(len(str(step)), len(str(step)) + 4):
                if 10**digits % step == 0 and 10**digits <= step * _MAX_LISTED:  # so the last digits decide
                    ends = range(0, 10**digits, int(step))
                    padded = "|".join(f"{end:0{digits}}" for end in ends)
                    return f"{self._between(0)} & /-?([0-9]+({padded})|{'|'.join(map(str, ends))})/"
            least = -_MAX_EXACT if low is None else max(int(low), -_MAX_EXACT)
            most = _MAX_EXACT if high is None else min(int(high), _MAX_EXACT)
            if step <= _MAX_DIVISOR and most - least >= step * (_MAX_LISTED - 1):
                schema = {"type": "integer", "multipleOf": int(step), "minimum": least, "maximum": most}
                return f"%json {json.dumps(schema)}"
        forms = []
        for value in self._nearest_zero(step):
            may_grow = value.denominator == 1 and value != 0 and (high if value > 0 else low) is None
            forms.append(_numeral(value).replace(".", r"\.") + "0{0,6}" * may_grow)
        return f"/{'|'.join(forms)}/"

    def integers(self, most: int) -> list[int] | None:
        """The range's values, if they are integers and no more than so many."""
        low, high, step = self._low, self._high, self._step
        if low is None or high is None or step is None or step.denominator > 1 or (high - low) / step >= most:
            return None
        return list(range(int(low), int(high) + 1, int(step)))

    def _nearest_zero(self, step: Fraction) -> list[Fraction]:
        first = -(_MAX_LISTED // 2) * step
        if self._high is not None:
            first = min(first, self._high - (_MAX_LISTED - 1) * step)
        if self._low is not None:
            first = max(first, self._low)
        values = (first + n * step for n in range(_MAX_LISTED))
        return [value for value in values if self._high is None or value <= self._high]

    def _between(self, places: int, has_exponents: bool = False) -> str | None:
        low = None if self._low is None else math.ceil(self._low * 10**places)
        high = None if self._high is None else math.floor(self._high * 10**places)
        sides = {"": (max(low or 0, 0), high), "-": (max(-(high or 0), 1), None if low is None else -low)}
        forms = []
        for sign, (least, most) in sides.items():
            if most is None or least <= most:
                unsigned = [*_plain(least, most, places), *(_scientific(least, most, places) if has_exponents else ())]
                forms.append(f"{sign}({'|'.join(unsigned)})")
        return f"/{'|'.join(forms)}/" if forms else None


def _exact(number: float) -> Fraction:
    """As it was written: 0.1 is a tenth."""
    return Fraction(repr(number))


def _common_multiple(a: Fraction, b: Fraction) -> Fraction:
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _places(number: Fraction) -> int:
    return next(places for places in range(number.denominator) if 10**places % number.denominator == 0)


def _numeral(number: Fraction) -> str:
    places = _places(number)
    whole, rest = divmod(int(abs(number) * 10**places), 10**places)
    return "-" * (number < 0) + str(whole) + (f".{rest:0{places}}" if places else "")


def _plain(least: int, most: int | None, places: int) -> Iterator[str]:
    """Patterns for the numerals from `least` to `most`, which count units of the last of so many places."""
    fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
    shortest = max(len(str(least)) - places, 1)
    longest = None if most is None else max(len(str(most)) - places, 1)
    if longest is None or longest > shortest + 1:
        yield f"[1-9][0-9]{{{shortest},{'' if longest is None else longest - 2}}}{fraction}"
    for width in sorted({shortest, longest or shortest}):
        digits = width + places
        low = least if width == shortest else 10 ** (digits - 1)
        high = most if most is not None and width == longest else 10**digits - 1
        for start, first, last in _blocks(f"{low:0{digits}}", f"{high:0{digits}}"):
            free = digits - len(start) - 1
            if len(start) < width:
                yield f"{start}[{first}-{last}][0-9]{{{free - places}}}{fraction}"
                continue
            whole, after = start[:width], start[width:]
            yield rf"{whole}\.{after}[{first}-{last}][0-9]{{0,{free}}}"
            if first == 0:  # zeros at the end may be left out
                kept = after.rstrip("0")
                yield rf"{whole}\.{kept}0{{0,{len(after) - len(kept)}}}" if kept else rf"{whole}(\.0{{1,{places}}})?"


def _blocks(low: str, high: str) -> Iterator[tuple[str, int, int]]:
    """Splits the digit strings from `low` to `high` into blocks: a start, a range for the next digit, then any."""
    fork = next((at for at in range(len(low)) if low[at] != high[at]), len(low) - 1)
    # Each end is followed up to its last digit that excludes anything.
    low_end, high_end = max(len(low.rstrip("0")) - 1, fork), max(len(high.rstrip("9")) - 1, fork)
    blocks = [(low[:fork], int(low[fork]) + (low_end > fork), int(high[fork]) - (high_end > fork))]
    blocks += [(low[:at], int(low[at]) + (at < low_end), 9) for at in range(fork + 1, low_end + 1)]
    blocks += [(high[:at], 0, int(high[at]) - (at < high_end)) for at in range(fork + 1, high_end + 1)]
    return (block for block in blocks if block[1] <= block[2])


def _scientific(least: int, most: int | None, places: int) -> Iterator[str]:
    """Patterns for numerals such as 6.02e23, in the powers of ten that the range has whole."""
    first = -_MAX_EXPONENT if least == 0 else len(str(least)) - places
    last = _MAX_EXPONENT if most is None else min(len(str(most)) - places - 2, _MAX_EXPONENT)
    for sign, low, high in [(r"\+?", max(first, 0), last), ("-", max(-last, 1), min(-first, _MAX_EXPONENT))]:
        if low <= high and most != 0:
            yield rf"[1-9](\.[0-9]{{1,{_PLACES}}})?[eE]{sign}0?({'|'.join(_plain(low, high, 0))})"
