"""Checks that an adapter has decided what to do about each member that it inherits.

A library reaches a buffer through any method of its base class. One that nobody has read may
give wrong data, so a member that a new version adds must fail a test.
"""

# What Python puts in every class.
_OF_ANY_CLASS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__"),
    *("__abstractmethods__", "_abc_impl", "__firstlineno__", "__static_attributes__"),
    *("__annotate_func__", "__annotations_cache__", "__slotnames__"),
}


def inherited_members(kind, library, stock=None):
    """The names that ``kind``'s bases from that package define, and a stock object's attributes."""
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == library]
    assert bases, f"{kind.__name__} inherits nothing from {library}"
    names = {name for base in bases for name in vars(base)}
    return (names | set(vars(stock) if stock is not None else ())) - _OF_ANY_CLASS


def assert_all_decided(members, as_stock, refused):
    """Each member either gives the stock result or raises an error that names the replacement."""
    as_stock, refused = set(as_stock), set(refused)
    assert not as_stock & refused, f"on both lists: {sorted(as_stock & refused)}"
    new = sorted(members - as_stock - refused)
    assert not new, f"read these in the library's source, and put each on a list: {new}"
