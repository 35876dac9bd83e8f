"""The first stage: from the relay's events, through the gate, into the inbox."""
