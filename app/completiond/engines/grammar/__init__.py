"""Constraints as llguidance grammars and matchers, with a bound on all the work that they cause."""

from completiond.engines.grammar.grammars import Grammars
from completiond.engines.grammar.json_schemas import schema_in
from completiond.engines.grammar.matcher import Follower, Matcher, dead_end

__all__ = ["Follower", "Grammars", "Matcher", "dead_end", "schema_in"]
