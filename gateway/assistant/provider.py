"""The model provider, through pydantic-ai. Only the SDK of the provider in use is imported."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_ai import exceptions, messages
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from gateway.assistant.content import clip
from gateway.assistant.errors import Failure, PromptTooLong
from gateway.assistant.settings import Settings

CATALOGUE_TIMEOUT = 5
_ADVICE = (
    (exceptions.ModelAuthenticationError, "authentication_failed", "The key was refused. Check {}_API_KEY."),
    (exceptions.ModelQuotaExceededError, "billing_error", "The account is out of credit or quota. Add some."),
    (exceptions.ModelRateLimitError, "rate_limit", "The provider's rate limit was reached. Try again later."),
    (exceptions.ModelNotFoundError, "model_not_found", "No such model. Check {0}_MODEL and {0}_BASE_URL."),
    (exceptions.ModelRequestRejectedError, "invalid_request", "The provider refused the request."),
    (exceptions.ModelConnectionError, "server_error", "The connection failed. Check {}_BASE_URL."),
    (Exception, "server_error", "The provider failed. Try again later."),
)


class Provider:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client, self.model = _connect(settings)
        self._catalogue: list[str] = []
        self._options = ModelSettings(timeout=settings.limits.llm_timeout_secs)
        self._options["cache"] = settings.provider == "anthropic"
        if settings.limits.max_output_tokens:
            self._options["max_tokens"] = settings.limits.max_output_tokens

    async def list_models(self) -> list[str]:
        """Empty when the provider gives no list, whatever the reason; the next call then asks again."""
        with suppress(Exception):
            async with asyncio.timeout(CATALOGUE_TIMEOUT):
                client = self._client.with_options(max_retries=0)
                self._catalogue = self._catalogue or [entry.id async for entry in client.models.list()]
        return self._catalogue

    async def generate(
        self,
        model: Model,
        history: Sequence[messages.ModelMessage],
        request: ModelRequestParameters,
        on_text: Callable[[str], None],
    ) -> messages.ModelResponse:
        """One response. The SDK retries only until it begins, so `on_text` never gets a piece twice."""
        try:
            async with model_request_stream(
                model, history, model_settings=self._options, model_request_parameters=request
            ) as stream:
                async for event in stream:
                    match event:
                        case messages.PartStartEvent(part=messages.TextPart(content=text)):
                            on_text(text)
                        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
                            on_text(text)
                response = stream.get()
        except Exception as error:
            detail = clip(str(error).replace(self._settings.api_key or "[key]", "[key]"), 600)
            # The library does not know llama.cpp's word for an overflow.
            is_local_overflow = getattr(error, "provider_error_type", "") == "exceed_context_size_error"
            if is_local_overflow or isinstance(error, exceptions.ModelContextWindowExceededError):
                raise PromptTooLong(f"it does not fit the model's context. ({detail})") from error
            _, kind, advice = next(row for row in _ADVICE if isinstance(error, row[0]))
            raise Failure(kind, f"{advice.format(self._settings.prefix)} ({detail})") from error
        ending = response.finish_reason or (response.provider_details or {}).get("finish_reason")
        if ending in (None, "error"):
            raise Failure("server_error", "The provider broke off its response. Try again later.")
        return response


def _connect(settings: Settings) -> tuple[Any, Callable[[str], Model]]:
    """The SDK's client, and what makes a model from its name."""
    if settings.provider == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        anthropic = AnthropicProvider(api_key=settings.api_key, base_url=settings.base_url)
        return anthropic.client, partial(AnthropicModel, provider=anthropic)
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    # Given no key, the SDK would send OPENAI_API_KEY to whichever server this is.
    openai = OpenAIProvider(api_key=settings.api_key or "none", base_url=settings.base_url)
    if not settings.is_compatible_server:
        return openai.client, partial(OpenAIResponsesModel, provider=openai)
    # Without this, a stream that was cut short would pass for a whole answer.
    profile: Any = {"openai_chat_streaming_requires_finish_reason": True}
    return openai.client, partial(OpenAIChatModel, provider=openai, profile=profile)
