"""Everything that `babel_lens.__all__` leads to: what the API reference must cover."""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module

import babel_lens as bl

PROTOCOLS = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__")


def parameters(function):
    """Each as `name` or `name=default`, with a `*` before those that must be named."""
    found = inspect.signature(function).parameters.values()
    return [
        "*" * (p.kind is p.KEYWORD_ONLY)
        + "..." * (p.kind is p.VAR_POSITIONAL)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in found
        if p.name not in ("self", "cls") and not p.name.startswith("_")
    ]


def own_classes():
    names = [m.name for m in pkgutil.walk_packages(bl.__path__, "babel_lens.")]
    modules = [import_module(name) for name in names if not name.endswith("__main__")]
    return {
        value
        for module in modules
        for value in vars(module).values()
        if inspect.isclass(value) and value.__module__.startswith("babel_lens")
    }


def members(cls):
    """Name -> (the member, or None for a field; the annotation of what it gives)."""
    found = {}
    for base in reversed(cls.__mro__):
        for name, value in vars(base).items() if base.__module__.startswith("babel_lens") else []:
            function = getattr(value, "fget", None) or getattr(value, "__func__", value)
            if inspect.isfunction(function):
                member = value if isinstance(value, property) else function
                found[name] = member, function.__annotations__.get("return")
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else []:
        found[field.name] = None, field.type
    return {k: v for k, v in found.items() if not k.startswith("_") or k in PROTOCOLS}


def public_objects():
    """Dotted name -> object, following what functions return and what results hold."""
    classes, found, seen = own_classes(), {}, set()

    def follow(annotation):
        words = re.findall(r"[\w.]+", str(annotation))
        for cls in sorted(classes - seen, key=str):
            if cls.__name__ in words or f"{cls.__module__}.{cls.__name__}" in words:
                visit_class(cls)

    def visit_class(cls):
        if cls not in seen:
            seen.add(cls)
            found[f"<{cls.__name__}>"] = cls
            for name, (member, gives) in members(cls).items():
                found[f"<{cls.__name__}>.{name}"] = member
                follow(gives)
            for child in sorted(classes.intersection(cls.__subclasses__()), key=str):
                visit_class(child)

    def visit(name, value):
        found[name] = value
        if inspect.ismodule(value):
            for inner in value.__all__:
                visit(f"{name}.{inner}", getattr(value, inner))
        elif value in classes:
            visit_class(value)
        elif inspect.isfunction(value):
            follow(value.__annotations__.get("return"))

    visit("bl", bl)
    return found
