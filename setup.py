from pathlib import Path

from setuptools import find_packages, setup

TESTS = ["pytest>=9", "hypothesis", "flashinfer-python", "httpx", "pillow", "pyyaml", "tokenizers"]
OBJECT_STORE = ["boto3", "flask", "flask-cors", "moto[s3]", "runai-model-streamer[s3]"]

setup(
    name="vllm-snug",
    version="0.2.0",
    description="INT4 routed experts, an FP8 or 4-bit KV cache and a cache guard for vLLM",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",
    packages=find_packages(include=["quant_methods*", "attention_backends*", "engine_ext*"]),
    package_data={"quant_methods.kernels.tuning": ["tables/*.json"]},
    install_requires=[
        "vllm>=0.35,<0.37",
        "pyarrow>=20",
        # vLLM brings these too, and chooses their versions.
        "blake3",
        "compressed-tensors",
        "filelock",
        "huggingface_hub",
        "jsonschema",
        "llvmlite",
        "msgspec",
        "numba",
        "numpy",
        "openai",
        "prometheus_client",
        "psutil",
        "pyzmq",
        "safetensors",
        "starlette",
        "torch",
        "tqdm",
        "transformers",
        "triton",
    ],
    extras_require={
        "pools": ["nixl>=1.5", "vllm-router>=0.1.17"],
        "test": TESTS,
        "slow-test": [*TESTS, *OBJECT_STORE, "kubernetes-validate", "ray", "uv"],
        "benchmark": [*TESTS, "gguf", "llama-cpp-python", "matplotlib"],  # For scripts/.
    },
    entry_points={
        "console_scripts": ["snug = engine_ext.cli.main:main"],
        "vllm.general_plugins": ["snug = engine_ext.plugin:register"],
        "vllm.platform_plugins": ["snug_cpu = engine_ext.plugin:cpu_platform"],
    },
)
