"""What the gateway writes in chat: answers, notices, their mentions and their parts."""
