"""The value that `data_ptr()` returns for a traced tensor, which has no memory."""

from __future__ import annotations

from typing import NoReturn

from compat.errors import UnsupportedError


class Address:
    """A placeholder address that only supports `%`, so that a test of its alignment passes.

    Any other use raises, since a Triton or a C kernel would follow a null pointer.
    """

    def __mod__(self, alignment: int) -> int:
        return 0

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "forward uses the address of a tensor, as a Triton or a C kernel does",
            "Wrap the kernel in torch.library.custom_op.",
            final=True,
        )

    __index__ = __int__ = __bool__ = __hash__ = __eq__ = __ne__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __and__ = _refuse
