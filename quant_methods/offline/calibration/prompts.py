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

from quant_methods.offline.nesting import TOO_DEEP

_SURROGATE = re.compile("[\ud800-\udfff]")


class Refused(Exception):
    """The fault is the document's, not the model's."""


class Prompter:
    def __init__(self, model: str, revision: str | None, trust_remote_code: bool) -> None:
        self.model = model
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        try:
            self.tokenizer = get_tokenizer(model, revision=revision, trust_remote_code=trust_remote_code)
        except Exception as error:  # The tokenizers library raises the bare class.
            raise self._cannot_load("the tokenizer", error) from None
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers makes one up from no files.
            raise ValueError(f"{model} lacks its tokenizer's files, which --data needs; add them.")
        # What the tokenizer puts before a text.
        self.opening = [token for token in self.tokenizer.encode("a")[:1] if token == self.tokenizer.bos_token_id]

    def prompts(self, content: str | dict[str, Any]) -> list[list[int]]:
        """A completion request may have several."""
        if isinstance(content, str):
            return [self._text(content)]
        if has_non_text_content(content.get("messages")):  # Asked first, because vLLM would fetch its address.
            raise Refused("it has a part that is not text, such as an image; remove such parts")
        renderer = self._renderer
        try:
            # vLLM changes the messages that it is given.
            prompts = asyncio.run(_render(renderer, copy.deepcopy(content)))
        except Exception as error:  # The server, too, makes an error response of any.
            raise Refused(f'vLLM does not take this request ({_brief(error)}); mend it, or use "text"') from None
        return [prompt["prompt_token_ids"] for prompt in prompts]

    def _text(self, text: str) -> list[int]:
        if _SURROGATE.search(text):  # JSON can spell one, and the tokenizer fails on it without saying why.
            raise Refused("it has half of a surrogate pair, which is no character; remove that")
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return tokens if tokens[:1] == self.opening else self.opening + tokens

    @cached_property
    def _renderer(self) -> Any:
        """That of `vllm launch render`, which is the server without its engine."""
        arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(["--language-model-only"])
        arguments.model = self.model
        arguments.revision = self.revision
        arguments.trust_remote_code = self.trust_remote_code
        arguments.renderer_num_workers = 1  # Each thread would keep the memory of the longest request that it saw.
        arguments.enable_auto_tool_choice = True
        # No weight is loaded, so it must not matter whether this machine could serve the model.
        arguments.hf_overrides = _without_quantization
        config, state = VllmConfig(), State()
        try:
            config.model_config = EngineArgs.from_cli_args(arguments).create_model_config()
            asyncio.run(init_render_app_state(config, state, arguments))
        except (OSError, RuntimeError, ValueError) as error:
            raise self._cannot_load("the chat template", error) from None
        return state.online_renderer

    def _cannot_load(self, what: str, error: Exception) -> ValueError:
        if "trust_remote_code" in str(error):
            return ValueError(f"{self.model} has code of its own; if you trust it, pass --trust-remote-code.")
        cause = f"in one of its JSON files, {TOO_DEEP}" if isinstance(error, RecursionError) else _brief(error)
        return ValueError(
            f"vLLM cannot load {what} of {self.model} ({cause}); check that its files are there and whole."
        )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _without_quantization(config: Any) -> Any:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


async def _render(renderer: Any, body: dict[str, Any]) -> list[Any]:
    """No limit on the length applies, since a long prompt is cut into samples."""
    request = (ChatCompletionRequest if "messages" in body else CompletionRequest).model_validate(body)
    unlimited = TokenizeParams(max_total_tokens=None, add_special_tokens=request.add_special_tokens)
    if "messages" not in body:
        return await renderer.preprocess_completion(request, request.prompt, None, tok_params=unlimited)
    result = await renderer.render_chat(request, tok_params=unlimited)
    if isinstance(result, ErrorResponse):
        raise ValueError(result.error.message)
    return result[1]
