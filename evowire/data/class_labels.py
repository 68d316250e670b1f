"""Comparing class labels that users spell in different ways."""

BINARY_VALUES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def normalize_label(label: object) -> str | float:
    """Return `label` as a float if it is numeric or boolean, else as stripped, casefolded text."""
    text = str(label).strip().casefold()
    try:
        return float(BINARY_VALUES.get(text, text))
    except ValueError:
        return text
