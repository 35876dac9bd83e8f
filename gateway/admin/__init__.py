"""What an operator asks of the store. Answers are plain data, ready for JSON, and nothing here prints."""
