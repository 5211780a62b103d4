"""Starts a prefill pool, a decode pool and vllm-router on the loopback address. Other arguments go to both pools."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

HOST = "127.0.0.1"
PROGRAMS = Path(sys.executable).parent
_LOOPBACK = {
    "VLLM_HOST_IP": HOST,
    "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
_PREFILL_ONLY = ("decode_cache", "staging_tokens")
_INT4_ONLY = ("group_size", "expert_kernels")


def _config_for(role: str, config: dict) -> str:
    given = config.get("snug", {})
    idle = _PREFILL_ONLY if role == "decode" else () if given.get("experts") == "int4" else _INT4_ONLY
    options = {key: value for key, value in given.items() if key not in idle}
    return json.dumps(config | {"snug": options | {"role": role}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000, help="of the router; the next four are taken too")
    parser.add_argument("--additional-config", type=json.loads, default={}, help="as JSON; the role is added to it")
    for role in ("prefill", "decode"):
        parser.add_argument(f"--{role}", type=shlex.split, default=[], metavar="'FLAGS'", help="for this pool alone")
    arguments, flags = parser.parse_known_args()
    if not (PROGRAMS / "vllm-router").exists():
        sys.exit("vllm-router is not installed beside this Python; run: pip install '.[pools]'")

    port, prefill, decode, metrics, side_channel = map(str, range(arguments.port, arguments.port + 5))
    running = {}
    variables = os.environ | _LOOPBACK | {"VLLM_NIXL_SIDE_CHANNEL_PORT": side_channel}
    router = [f"{PROGRAMS}/vllm-router", "--vllm-pd-disaggregation", "--host", HOST, "--port", port]
    router += ["--prometheus-host", HOST, "--prometheus-port", metrics, "--worker-startup-check-interval", "1"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for role, pool in (("prefill", prefill), ("decode", decode)):
            command = [f"{PROGRAMS}/vllm", "serve", arguments.model, "--quantization", "snug", *flags]
            command += [
                "--additional-config",
                _config_for(role, arguments.additional_config),
                *getattr(arguments, role),
            ]
            command += ["--host", HOST, "--port", pool]
            running[f"The {role} pool"] = subprocess.Popen(command, env=variables)
            router += [f"--{role}", f"http://{HOST}:{pool}"]
            print(f"The {role} pool is starting at http://{HOST}:{pool}", flush=True)
        running["The router"] = subprocess.Popen(router)
        print(f"Once both are up, clients use http://{HOST}:{port}/v1", flush=True)
        ended, _ = os.wait()
        sys.exit(next(f"{name} has stopped; see its log above." for name, ran in running.items() if ran.pid == ended))
    except KeyboardInterrupt:
        pass
    finally:
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.wait()


if __name__ == "__main__":
    main()
