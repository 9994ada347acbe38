"""The host evaluator, for layers that have no shader."""
