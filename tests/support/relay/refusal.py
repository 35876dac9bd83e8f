"""How any part of the double says no."""


class Refused(Exception):
    """Becomes an OK false or a CLOSED on the socket, and an error body with `status` over HTTP."""

    def __init__(self, message, status=400, **extra):
        super().__init__(message)
        self.message = message
        self.status = status
        self.extra = extra
