"""Keys, events, signatures, attestations and thread tags. No I/O."""
