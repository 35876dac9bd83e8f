"""Flags, environment and env files, parsed once into frozen settings."""
