"""Everything that goes to chat: answers, notices, reactions, typing and the owner's live view."""
