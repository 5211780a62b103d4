"""The tokens that vLLM's server makes of a text or a request, by its own code and without an engine."""

import asyncio
import copy
import re
from functools import cached_property
from typing import Any

from starlette.datastructures import State
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers import TokenizeParams
from vllm.renderers.chat_utils import has_non_text_content
from vllm.tokenizers import get_tokenizer
from vllm.utils.argparse_utils import FlexibleArgumentParser

from quant_methods.offline.errors import one_line
from quant_methods.offline.nesting import TOO_DEEP

_SURROGATE = re.compile("[\ud800-\udfff]")


class DocumentRefused(Exception):
    """The fault is the document's, not the model's."""


class Prompter:
    """Tokenizes documents for one model."""

    def __init__(self, model: str, revision: str | None, trust_remote_code: bool) -> None:
        self.model = model
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        try:
            self.tokenizer = get_tokenizer(model, revision=revision, trust_remote_code=trust_remote_code)
        except Exception as error:  # The tokenizers library raises the bare class.
            raise self._cannot_load("the tokenizer", error) from None
        # Where the files are missing, transformers makes up a tokenizer that has only special tokens.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ValueError(f"{model} lacks its tokenizer's files, which --data needs; add them.")
        # Some tokenizers have a BOS token, but do not put it before a text.
        bos = self.tokenizer.bos_token_id
        self.bos_tokens: list[int] = [bos] if self.tokenizer.encode("a")[:1] == [bos] else []

    def prompts(self, content: str | dict[str, Any]) -> list[list[int]]:
        """The tokens of each prompt in a document. Only a completion request may have several."""
        if isinstance(content, str):
            return [self._tokenize_text(content)]
        if has_non_text_content(content.get("messages")):  # This comes first, because vLLM would fetch the address.
            raise DocumentRefused("it has a part that is not text, such as an image; remove such parts")
        renderer = self._renderer  # A failure to load it is the model's fault, so it stays outside the `try`.
        try:
            # vLLM changes the messages that it is given.
            prompts = asyncio.run(_render(renderer, copy.deepcopy(content)))
        except Exception as error:  # The server, too, makes an error response of any.
            cause = f'vLLM does not take this request ({one_line(error)}); mend it, or use "text"'
            raise DocumentRefused(cause) from None
        return [prompt["prompt_token_ids"] for prompt in prompts]

    def _tokenize_text(self, text: str) -> list[int]:
        if _SURROGATE.search(text):  # JSON can spell one, and the tokenizer fails on it without saying why.
            raise DocumentRefused("it has half of a surrogate pair, which is no character; remove that")
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        if tokens[:1] == self.bos_tokens:
            return tokens
        return self.bos_tokens + tokens

    @cached_property
    def _renderer(self) -> Any:
        """The renderer of `vllm launch render`, which is the server without its engine."""
        arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(["--language-model-only"])
        arguments.model = self.model
        arguments.revision = self.revision
        arguments.trust_remote_code = self.trust_remote_code
        arguments.renderer_num_workers = 1  # Each thread would keep the memory of the longest request that it saw.
        arguments.enable_auto_tool_choice = True
        # No weight is loaded, so it must not matter whether this machine could serve the model.
        arguments.hf_overrides = _without_quantization
        config = VllmConfig()
        state = State()
        try:
            config.model_config = EngineArgs.from_cli_args(arguments).create_model_config()
            asyncio.run(init_render_app_state(config, state, arguments))
        except (OSError, RuntimeError, ValueError) as error:
            raise self._cannot_load("the chat template", error) from None
        return state.online_renderer

    def _cannot_load(self, what: str, error: Exception) -> ValueError:
        if "trust_remote_code" in str(error):
            return ValueError(f"{self.model} has code of its own; if you trust it, pass --trust-remote-code.")
        cause = f"in one of its JSON files, {TOO_DEEP}" if isinstance(error, RecursionError) else one_line(error)
        return ValueError(
            f"vLLM cannot load {what} of {self.model} ({cause}); check that its files are there and whole."
        )


def _without_quantization(config: Any) -> Any:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


async def _render(renderer: Any, body: dict[str, Any]) -> list[Any]:
    if "messages" not in body:
        request = CompletionRequest.model_validate(body)
        return await renderer.preprocess_completion(request, request.prompt, None, tok_params=_unlimited(request))
    request = ChatCompletionRequest.model_validate(body)
    result = await renderer.render_chat(request, tok_params=_unlimited(request))
    if isinstance(result, ErrorResponse):
        raise ValueError(result.error.message)
    _conversation, prompts = result
    return prompts


def _unlimited(request: ChatCompletionRequest | CompletionRequest) -> TokenizeParams:
    """No limit on the length applies, since a long prompt is cut into samples."""
    return TokenizeParams(max_total_tokens=None, add_special_tokens=request.add_special_tokens)
