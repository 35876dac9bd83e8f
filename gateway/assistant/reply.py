"""Which of the model's words the client gets, and when.

Clients take the text after a turn's last tool call for its answer, and ACP cannot withdraw text. So text
streams only while nothing can veto it; otherwise it is held until it is accepted.
"""

from collections.abc import Callable


class Reply:
    def __init__(self, send: Callable[[str], None], *, streams: bool) -> None:
        self._send, self._streams = send, streams
        self.draft = self._sent_since_tool_call = self.vetoed = ""
        self._accepted: list[str] = []

    def write(self, text: str) -> None:
        self.draft += text
        if self._streams and text:
            self._sent_since_tool_call += text
            self._send(text)

    def send_as_narration(self) -> None:
        """Sends a draft that comes before tool calls, unless the client would join it to an earlier answer."""
        if self.draft and not self._streams and not self._accepted:
            self._send(self.draft)
        self.draft = self._sent_since_tool_call = ""

    def veto(self) -> None:
        """The draft is kept as `vetoed`, to be the answer after all if the model writes no other."""
        self.vetoed, self.draft = self.draft, ""

    def accept(self) -> None:
        """The draft is an answer. A steer may yet add another, and both must follow the last tool call."""
        self._accepted.append(self.draft)
        self.draft, self.vetoed, self._streams = "", "", False

    def finish(self) -> None:
        answers = filter(None, [*self._accepted, self.vetoed])
        if rest := "\n\n".join(answers).removeprefix(self._sent_since_tool_call):
            self._send(rest)
