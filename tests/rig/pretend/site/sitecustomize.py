"""With this folder on PYTHONPATH, every Python process has the pretend GPU, but for those that only compile."""

import os

if os.environ.get("SNUG_TEST_DEVICE") == "pretend" and os.environ.get("TRITON_INTERPRET") == "1":
    from rig.pretend import bare, pretend_gpu

    pretend_gpu.install()
    bare.install(pretend=True)
