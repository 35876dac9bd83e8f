"""Who may speak: modes, the sibling verdict and its backoff, rules, the loop guard."""
