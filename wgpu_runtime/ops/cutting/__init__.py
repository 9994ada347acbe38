"""Which part of its inputs each operator needs for a part of its result."""
