"""What is known of each op: how it may be split, what it costs, and what one rank runs for it.

Importing the package registers the specification of every op that it knows.
"""

from autoparallel.ops import aten, attention, moe, regions  # noqa: F401
