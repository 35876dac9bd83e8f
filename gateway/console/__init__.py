"""The web console. It shows what `admin` answers, and has no logic of its own about the store."""
