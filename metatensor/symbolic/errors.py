"""The root of all errors. It lives in the lowest layer so that every layer can derive from it."""


class MetaTensorError(Exception):
    """Base of every error that this package raises."""


class UndecidedError(MetaTensorError, RuntimeError):
    """A question has no single answer for all sizes or values, and nothing can record a choice."""


class SpecError(MetaTensorError, ValueError):
    """A size, dtype, device or tensor was declared or spelled wrongly."""
