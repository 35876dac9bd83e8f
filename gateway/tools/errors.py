"""How a tool fails."""


class ToolError(Exception):
    """Why a call failed and what to do about it, in words for the model."""
