"""Changes that happen whole or not at all."""

from collections.abc import Callable

Undo = Callable[[], None]


def remember(*owners: object) -> Undo:
    """Return a function that gives each owner the attributes that it has now.

    Nothing is copied, so this holds for owners that replace their arrays and containers instead of changing them.
    """
    saved = [(owner, dict(vars(owner))) for owner in owners]

    def undo() -> None:
        for owner, attributes in saved:
            for name in vars(owner).keys() - attributes.keys():
                delattr(owner, name)
            vars(owner).update(attributes)

    return undo


def together(*undos: Undo) -> Undo:
    def undo() -> None:
        for each in undos:
            each()

    return undo
