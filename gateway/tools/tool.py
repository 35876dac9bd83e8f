"""A tool is a Struct of arguments that can run. The one class gives its schema and checks its input."""

from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.tools.call import Call

ChannelName = Annotated[
    str, Meta(max_length=300, description="A channel's id or name. Default: the current conversation's.")
]
MessageId = Annotated[str, Meta(max_length=1000, description="A message's id: 64 hex digits.")]
Cursor = Annotated[
    str, Meta(max_length=100, description="`next_cursor` from the previous result, for the next page.")
]
Limit = Annotated[int, Meta(ge=1, le=100, description="The most entries to return.")]


class Tool(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A subclass's docstring is the description that the model reads."""

    read_only: ClassVar[bool] = True

    async def run(self, call: Call) -> Json:
        """Raises ToolError or RelayError."""
        raise NotImplementedError
