"""A tokenizer for the tiny models, whose word for token 7 is w7, and data in those words."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from quant_methods.calibration.data import Sampling

from checkpoints import VOCABULARY, random_tokens

BOS, MEDIA_TOKEN = 1, 2
TEMPLATE = "{{ bos_token }}{% for message in messages %} w3 {{ '' + message.content }}{% endfor %}"


def add_tokenizer(folder):
    special = {BOS: "<s>", MEDIA_TOKEN: "<|media_pad|>"}
    words = Tokenizer(models.WordLevel({special.get(token, f"w{token}"): token for token in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", pad_token="<|media_pad|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return str(folder)


def save_text(folder, tokens=1024, length=64, seed=100):
    (path := folder / f"text-{seed}.txt").write_text(" ".join(f"w{token}" for token in random_tokens(seed, 2 * tokens)))
    return Sampling(path, tokens, length, trust_remote_code=False)
