"""Constraints as llguidance grammars and matchers, with a bound on all the work that they cause."""
