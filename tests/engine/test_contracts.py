"""What snug assumes of vLLM's behaviour, which no signature shows. Each runs by itself, so a break has a name."""

import math
import re
from pathlib import Path

import pytest
import torch
from vllm import SamplingParams
from vllm.config import CompilationMode
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import models
from vllm.platforms import CpuArchEnum, current_platform

from rig.engines import generate, on_the_cpu, start
from rig.models.checkpoints import VOCABULARY, random_tokens

PROMPT = random_tokens(0, 20)


@on_the_cpu
@pytest.mark.parametrize("compilation", [{}, {"mode": None}, {"mode": 0}], ids=["unset", "none", "zero"])
def test_compilation_mode_that_nobody_set_is_not_taken_for_a_choice(tiny, compilation):
    arguments = EngineArgs(tiny(), quantization="snug", skip_tokenizer_init=True, compilation_config=compilation)
    assert arguments.create_engine_config().compilation_config.mode == CompilationMode.NONE


class TestSampling:
    """vLLM's sampler calls operations of its CPU build, which snug must define, and others on each architecture."""

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny):
        with start(tiny(), max_logprobs=VOCABULARY, logprobs_mode="processed_logprobs") as llm:
            yield llm

    @staticmethod
    def distribution(llm, **options):
        params = SamplingParams(max_tokens=1, logprobs=VOCABULARY, detokenize=False, seed=0, **options)
        (logprobs,) = generate(llm, PROMPT, params).outputs[0].logprobs
        return torch.tensor([math.exp(logprobs[token].logprob) for token in range(VOCABULARY)], dtype=torch.float64)

    @pytest.mark.parametrize("architecture", [CpuArchEnum.X86, CpuArchEnum.ARM], ids=["x86", "arm"])
    @pytest.mark.parametrize("options", [{"top_k": 5}, {"top_p": 0.3}, {"top_k": 9, "top_p": 0.6}], ids=str)
    def test_top_k_and_top_p_keep_the_likeliest_tokens(self, llm, monkeypatch, architecture, options):
        likeliest = self.distribution(llm).sort(descending=True).values[: options.get("top_k")]
        likeliest /= likeliest.sum()
        before = likeliest.cumsum(0) - likeliest
        kept = likeliest[before < options.get("top_p", 2)]
        monkeypatch.setattr(type(current_platform), "get_cpu_architecture", classmethod(lambda cls: architecture))
        found = self.distribution(llm, **options).sort(descending=True).values
        torch.testing.assert_close(found[found > 0], kept / kept.sum(), atol=1e-4, rtol=0)

    def test_min_p_drops_what_is_far_below_the_likeliest(self, llm):
        plain = self.distribution(llm)
        assert torch.equal(self.distribution(llm, min_p=0.5) > 0, plain >= 0.5 * plain.max())

    def test_temperature_is_a_power(self, llm):
        squared = self.distribution(llm) ** 2
        torch.testing.assert_close(self.distribution(llm, temperature=0.5), squared / squared.sum(), atol=1e-4, rtol=0)

    def test_allowed_tokens_and_biases_apply(self, llm):
        plain = self.distribution(llm)
        found = self.distribution(llm, allowed_token_ids=[3, 4], logit_bias={3: 1.0})
        assert found.nonzero().flatten().tolist() == [3, 4]
        assert (found[3] / found[4]).item() == pytest.approx(math.e * (plain[3] / plain[4]).item(), rel=1e-3)

    @pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
    def test_penalty_lowers_the_token_that_came_before(self, llm, penalty):
        def odds(**options):
            """Of the first token coming again."""
            params = SamplingParams(max_tokens=2, logprobs=VOCABULARY, detokenize=False, seed=0, **options)
            answer = generate(llm, PROMPT, params).outputs[0]
            probability = math.exp(answer.logprobs[1][answer.token_ids[0]].logprob)
            return probability / (1 - probability)

        assert odds(**{penalty: 2.0}) / odds() == pytest.approx(math.exp(-2), rel=1e-3)

    def test_repetition_penalty_lowers_the_prompts_tokens_alone(self, llm):
        change = self.distribution(llm, repetition_penalty=2.0) / self.distribution(llm)
        assert set((change < 0.999 * change.median()).nonzero().flatten().tolist()) == set(PROMPT)


def test_portable_models_leave_their_cache_to_the_attention_layer():
    """One that did not would write keys past the fit's transform. Read any that is new here, and exclude it."""
    reaches_in = re.compile(r"attn\.(kv_cache\b|impl\b|layer_name)|get_attention_context|unified_kv_cache_update")
    sources = {path.stem: path.read_text() for path in Path(models.__path__[0]).glob("*.py")}
    found = {name for name, source in sources.items() if "= Attention(" in source and reaches_in.search(source)}
    # Gemma does so for layers that share a cache, Zaya has recurrent states, and Hunyuan V3 does so on HPC_ATTN. Each
    # of those is an obstacle. DFlash is a drafter, and so is not fitted.
    assert {"gemma4"} <= found <= {"gemma3n", "gemma4", "zaya", "hy_v3", "qwen3_dflash"}
