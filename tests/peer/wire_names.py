"""The names by which daemons know the parts of a message, found from its type."""

from msgspec import inspect


def names_in(kind, prefix=""):
    """Each field as a dotted path, with whether it is required. In an array its place counts."""
    return dict(_walk(inspect.type_info(kind), prefix))


def _walk(info, prefix, has_alternative=False):
    is_array = isinstance(info, inspect.NamedTupleType) or getattr(info, "array_like", False)
    for place, field in enumerate(getattr(info, "fields", ())):
        path = f"{prefix}{place if is_array else field.encode_name}"
        yield path, field.required and not has_alternative
        yield from _walk(field.type, f"{path}.")
    for word in getattr(info, "values", ()):  # of a Literal
        yield f"{prefix}{word}", False
    inner = [getattr(info, it, None) for it in ("item_type", "key_type", "value_type")]
    for each in *filter(None, inner), *getattr(info, "item_types", ()):
        yield from _walk(each, prefix)
    choices = [it for it in getattr(info, "types", ()) if it != inspect.NoneType()]  # of a union
    for each in choices:
        yield from _walk(each, prefix, has_alternative=len(choices) > 1)
