"""What each call does with its input, as far as that matters to Python's values."""

import dataclasses


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    # It joins or cuts along an axis, so the items of a list of numbers are rows.
    has_rows: bool = False
    # An empty list stands for no rows of whatever the other replicas have.
    joins: bool = False
    # It reduces along its axis too, first of all on this replica.
    reduces_rows: bool = False
    # It moves one replica's values unchanged, so each can keep its own type.
    moves: bool = False
    # This replica is the root or the sender, and tells the others of its nest.
    gives: bool = False
    # This replica's input is not read, and says only what it expects.
    takes: bool = False
    # None or a string may be the whole input.
    allows_constant: bool = False


ELEMENTWISE = Use()
ALONG_AXIS = Use(has_rows=True, joins=True, reduces_rows=True)
JOIN = Use(has_rows=True, joins=True)
CUT = Use(has_rows=True)
BROADCAST = Use(moves=True, gives=True, allows_constant=True)
TAKE_BROADCAST = Use(moves=True, takes=True, allows_constant=True)
SCATTER = Use(has_rows=True, gives=True)
TAKE_PART = Use(has_rows=True, takes=True)
SEND = Use(moves=True, gives=True)
RECEIVE = Use(moves=True, takes=True)
COMPARE = Use(moves=True, allows_constant=True)
VARIABLE = Use(has_rows=True, joins=True)


def gather(stack: object) -> Use:
    """To stack lists takes the same of them as to cut them."""
    try:
        return CUT if stack else JOIN
    except Exception:
        return JOIN  # The call says what is wrong with it.


def reduction(axis: object) -> Use:
    return ELEMENTWISE if axis is None else ALONG_AXIS
