"""Reading sizes such as `2*seq + 1` from text. Nothing is evaluated as Python."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NoReturn

from .bounds import bounds
from .division import floordiv, maximum, minimum, mod
from .errors import SpecError
from .sizes import Dim, Size, product, terms_of

_TOKEN = re.compile(r"\s*([0-9][0-9_]*|[^\W\d]\w*|//|\*\*|[<>=!]=|\S|$)")
MAX_LENGTH = 4096
_MAX_NESTING = 32
_MAX_DIGITS = 40
_MAX_POWER = 8
_MAX_TERMS = 256


class Reader:
    """A cursor over one line of text whose errors point at the fault."""

    def __init__(self, text: str, what: str, size_named: Callable[[str], Size] = Dim) -> None:
        if len(text) > MAX_LENGTH:
            raise SpecError(f"the {what} is longer than {MAX_LENGTH} characters")
        self.text, self.what, self._size_named = text, what, size_named
        self._end = self._nesting = 0
        self.token, self.start = "", 0
        self.advance()

    def advance(self) -> str:
        """Move on, and return the token that was current. At the end, the token is empty."""
        passed, match = self.token, _TOKEN.match(self.text, self._end)
        assert match is not None
        self.token, self.start, self._end = match[1], match.start(1), match.end()
        return passed

    def accept(self, *tokens: str) -> str | None:
        return self.advance() if self.token in tokens else None

    def expect(self, token: str, wanted: str | None = None) -> None:
        if self.accept(token) is None:
            self.unexpected(wanted or repr(token))

    def unexpected(self, wanted: str) -> NoReturn:
        self.fail(f"expected {wanted}, found {repr(self.token) if self.token else 'the end'}")

    def fail(self, reason: str, at: int | None = None) -> NoReturn:
        pointer = " " * (self.start if at is None else at) + "^"
        raise SpecError(f"bad {self.what}: {reason}\n  {self.text}\n  {pointer}")

    def size(self) -> Size:
        self._nesting += 1
        if self._nesting > _MAX_NESTING:
            self.fail(f"more than {_MAX_NESTING} nested brackets")
        result = self._product()
        while sign := self.accept("+", "-"):
            result = result + self._product() if sign == "+" else result - self._product()
        self._nesting -= 1
        return result

    def _product(self) -> Size:
        result = self._power()
        while sign := self.accept("*", "//", "%", "/"):
            at, right = self.start, self._power()
            if sign == "*":
                result = self._multiply(result, right)
            elif sign == "/":
                self.fail("sizes are integers, so divide with //", at - 1)
            elif bounds(right)[0] <= 0:
                self.fail("a divisor must be positive", at)
            else:
                result = floordiv(result, right) if sign == "//" else mod(result, right)
        return result

    def _multiply(self, left: Size, right: Size) -> Size:
        result = product([left, right]) if len(terms_of(left)) * len(terms_of(right)) <= _MAX_TERMS else None
        if result is None or any(len(m) > 2 * _MAX_POWER or abs(k) >= 10**_MAX_DIGITS for m, k in terms_of(result)):
            self.fail("the formula is too large")
        return result

    def _power(self) -> Size:
        negative = False
        while self.accept("-"):
            negative = not negative
        result = base = self._operand()
        if self.accept("**"):
            at, exponent = self.start, self._operand()
            limit = 128 if isinstance(base, int) else _MAX_POWER
            if not isinstance(exponent, int) or not 1 <= exponent <= limit:
                self.fail(f"an exponent is a number from 1 to {limit}", at)
            for _ in range(exponent - 1):
                result = self._multiply(result, base)
        return -result if negative else result

    def _operand(self) -> Size:
        if self.accept("("):
            inner = self.size()
            self.expect(")")
            return inner
        if self.token[:1].isascii() and self.token[:1].isdigit():
            if len(self.token) > _MAX_DIGITS:
                self.fail("the number is too large")
            return int(self.advance().replace("_", ""))
        if not self.token.isidentifier():
            self.unexpected("a size (a number or a name)")
        name = self.advance()
        if name not in ("min", "max") or not self.accept("("):
            return self._size_named(name)
        cases = [self.size()]
        while self.accept(","):
            cases.append(self.size())
        self.expect(")")
        return minimum(*cases) if name == "min" else maximum(*cases)
