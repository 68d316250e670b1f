"""Column names that spell a Greek letter, such as `theta` or `omega_0`."""

import re

_LETTER_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma "
    "sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
GREEK_LETTERS = dict(zip(_LETTER_NAMES.split(), "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", strict=True))


def split_greek_name(name: str) -> tuple[str, str] | None:
    """Return the letter's name and the subscript, which may be "", or None for another `name`.

    A column named pi stays text, so that it differs from the constant.
    """
    match = re.fullmatch(r"([A-Za-z]+)(?:_([A-Za-z]|[0-9]+)|([0-9]*))", name)
    if not match or match[1] not in GREEK_LETTERS or name == "pi":
        return None
    return match[1], match[2] or match[3]


def spell_greek_name(name: str) -> str:
    """Return `name` with its Greek letter as one character, if it spells one."""
    if not (parts := split_greek_name(name)):
        return name
    letter_name, _ = parts
    return GREEK_LETTERS[letter_name] + name.removeprefix(letter_name)
