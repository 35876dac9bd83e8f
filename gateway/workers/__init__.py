"""Worker processes and their sessions. Nothing here knows of chat."""
