"""What the team and the owner see of an agent at work. None of it may fail or delay a turn."""
