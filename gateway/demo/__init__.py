"""The whole job on an embedded relay, with nothing configured."""
