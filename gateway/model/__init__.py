"""The values that stages hand each other. Nothing here does I/O."""
