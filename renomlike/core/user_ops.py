"""Guards for `Op` subclasses written outside the library. Built-in ops do not pay for them."""


def guard(op: type) -> None:
    """Called as such a class is defined."""
