"""Tokenizers for the tiny models, and data in the words of the first, whose word for token 7 is w7."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from quant_methods.offline.calibration.data import DrawnDocuments, Sampling

from rig.models.checkpoints import VOCABULARY, random_tokens

BOS, MEDIA_TOKEN = 1, 2
TEMPLATE = "{{ bos_token }}{% for message in messages %} w3 {{ '' + message.content }}{% endfor %}"
# As Qwen3's does, it prints tools and calls as JSON, and takes content only as a string.
TOOLS_TEMPLATE = (
    "{{ mood }}{{ reasoning_effort }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content if message.content is string else '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}{{ '<assistant>' if add_generation_prompt else '' }}"
)


def add_tokenizer(folder, template=TEMPLATE):
    special = {BOS: "<s>", MEDIA_TOKEN: "<|media_pad|>"}
    words = Tokenizer(models.WordLevel({special.get(token, f"w{token}"): token for token in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", pad_token="<|media_pad|>", chat_template=template
    ).save_pretrained(folder)
    return str(folder)


def add_verbatim_tokenizer(folder):
    """A token for each byte, and one that begins a text."""
    alphabet = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    letters.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<s>", chat_template=TOOLS_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return str(folder)


def verbatim(folder, pieces):
    return Tokenizer.from_file(f"{folder}/tokenizer.json").decode_batch(pieces)


def read_pieces(folder, sampling):
    return DrawnDocuments(sampling).pieces(folder)


def save_text(folder, tokens=1024, length=64, seed=100):
    (path := folder / f"text-{seed}.txt").write_text(" ".join(f"w{token}" for token in random_tokens(seed, 2 * tokens)))
    return Sampling(path, tokens, length, trust_remote_code=False)
