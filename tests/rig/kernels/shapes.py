"""One rank of GLM-5.2 and of Kimi K2.5 at tensor parallel 8, and the whole of Qwen3-30B-A3B."""

from attention_backends.kernels.int4.layout import RowShape
from engine_ext.tuning.cases.attention import AttentionShape
from engine_ext.tuning.cases.experts import ExpertShape
from engine_ext.tuning.cases.int4 import Int4Shape

EXPERTS = {
    "GLM-5.2": ExpertShape(6144, 256, 256, 8),
    "Kimi K2.5": ExpertShape(7168, 256, 384, 8),
    "Qwen3-30B-A3B": ExpertShape(2048, 768, 128, 8),
}
ATTENTION = {"GLM-5.2 and Kimi K2.5": AttentionShape(8), "Qwen3-30B-A3B": AttentionShape(32, 4, 128)}
INT4_ATTENTION = {"Kimi K2.5": Int4Shape(8), "Qwen3-30B-A3B": Int4Shape(32, 4, RowShape(128))}

# Gemma 4's experts and gpt-oss's attention, at which the kernels' other forms are built.
OTHER_EXPERTS = ExpertShape(2816, 704, 128, 8)
WITH_SINKS = AttentionShape(64, 8, 64)
