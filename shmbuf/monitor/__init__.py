"""Looks at a run from outside: the step tracker, the view of ``top``, and the reading of dumps."""
