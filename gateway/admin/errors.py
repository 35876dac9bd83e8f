"""Why an operator's request was not carried out, in words for that operator."""


class NotFound(Exception):
    """The store has no such record."""


class BadRequest(Exception):
    """The request is malformed, or could mean several things."""
