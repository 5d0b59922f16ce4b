"""A griffe extension that lets mkdocstrings show the entry points as `help()` does, without importing torch."""

import inspect
import re

import griffe

from autoparallel.options import takes_options


class AsHelpShows(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:  # torch's docstrings say "Example", but griffe shows code only under "Examples"
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_function_instance(self, *, func, **kwargs):
        spell_out_options(func, func)

    def on_class_members(self, *, cls, **kwargs):
        spell_out_options(cls, cls.members.get("__init__"))


def spell_out_options(owner, function):
    """Do to the parsed source what the decorator `takes_options` does at import."""
    if not any(decorator.callable_path.endswith(".takes_options") for decorator in owner.decorators):
        return

    def stand_in(**options):
        pass

    stand_in.__doc__ = owner.docstring.value
    owner.docstring.value = takes_options(stand_in).__doc__
    *own, _ = function.parameters
    added = [
        griffe.Parameter(
            name,
            annotation=inspect.formatannotation(option.annotation).replace("collections.abc.", ""),
            kind=griffe.ParameterKind.keyword_only,
            default=repr(option.default),
        )
        for name, option in inspect.signature(stand_in).parameters.items()
        if name not in function.parameters
    ]
    function.parameters = griffe.Parameters(*own, *added)
