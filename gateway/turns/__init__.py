"""The middle stage: from the inbox, through a worker, to an answer or a reason."""
