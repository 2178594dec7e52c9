"""Comparing an agent's attribute, of any type, with what a person wrote."""

from runrig.wire import mesos


def has_value(attribute: mesos.Attribute, text: str) -> bool:
    """Return whether an attribute equals the text, or is a set or ranges that contain it."""
    if attribute.text:
        return attribute.text.value == text
    if attribute.set:
        return text in attribute.set.item
    try:
        number = float(text)
    except ValueError:
        return False
    if attribute.ranges:
        return any(span.begin <= number <= span.end for span in attribute.ranges.range)
    return attribute.scalar is not None and abs(attribute.scalar.value - number) < 0.0005
