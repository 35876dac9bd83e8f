"""The owner's live view of an agent at work (NIP-AO)."""
