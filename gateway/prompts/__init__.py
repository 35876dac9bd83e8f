"""Everything that goes into a prompt."""
