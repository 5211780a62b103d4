"""A chat log gives the tokens that vLLM's server makes of the same requests."""

import copy
import json

import pytest

from quant_methods.offline.calibration.data import Sampling

from rig.engines import TINY, greedy, start
from rig.models.checkpoints import save_tiny
from rig.models.texts import add_verbatim_tokenizer, read_pieces
from rig.servers import serve

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": PARAMETERS}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Zürich"}'}}
QUESTION = {"role": "user", "content": "Rain?"}
CHATS = {
    "plain": {"messages": [QUESTION, {"role": "assistant", "content": "No."}]},
    "parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in ("A", "B")]}]},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "call": {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Dry"},
        ],
        "tools": TOOLS,
    },
    "developer": {"messages": [{"role": "developer", "content": "Be brief."}, QUESTION]},
    "options": {"messages": [QUESTION], "chat_template_kwargs": {"mood": "calm"}, "add_generation_prompt": False},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_verbatim_tokenizer(save_tiny(tmp_path_factory.mktemp("chat"), vocab_size=320))


def tokens_of(model, folder, record):
    (folder / "data.jsonl").write_text(json.dumps(record))
    (tokens,) = read_pieces(model, Sampling(folder / "data.jsonl", 512, 512, False))
    return tokens


@pytest.fixture(scope="module")
def llm(model):
    with start(model, defaults=TINY | {"skip_tokenizer_init": False}) as llm:
        yield llm


@pytest.mark.parametrize("name", CHATS)
def test_chat_has_the_tokens_of_llm_chat(model, llm, tmp_path, name):
    chat = copy.deepcopy(CHATS[name])  # vLLM changes the messages that it is given.
    (output,) = llm.chat(**chat, sampling_params=greedy(1), use_tqdm=False)
    assert tokens_of(model, tmp_path, CHATS[name]) == output.prompt_token_ids


@pytest.mark.slow
def test_run_batch_file_has_the_tokens_of_the_server(model, tmp_path):
    requests = [("/v1/chat/completions", chat) for chat in CHATS.values()]
    requests += [("/v1/chat/completions", CHATS["tools"] | {"tool_choice": "required", "reasoning_effort": "low"})]
    requests += [("/v1/completions", {"prompt": prompt}) for prompt in ("Rain?\n\n", [5, 6, 7])]
    flags = "--quantization snug --kv-cache-memory-bytes 8M --enable-auto-tool-choice --tool-call-parser hermes"
    with serve(tmp_path, model, *flags.split()) as client:
        for url, given in requests:
            body = given | {"model": model, "max_tokens": 1}
            answer = client.post(url.removeprefix("/v1"), body=body | {"return_token_ids": True}, cast_to=object)
            expected = answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"]
            record = {"custom_id": "1", "method": "POST", "url": url, "body": body}
            assert tokens_of(model, tmp_path, record) == expected, given
