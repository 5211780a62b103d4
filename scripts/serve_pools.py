"""Starts a prefill pool, a decode pool and vllm-router on the loopback address. Other arguments go to both pools."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

HOST = "127.0.0.1"
PROGRAMS = Path(sys.executable).parent
_LOOPBACK_VARIABLES = {
    "VLLM_HOST_IP": HOST,
    "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
_PREFILL_ONLY_OPTIONS = ("decode_cache", "staging_tokens")
_INT4_ONLY_OPTIONS = ("group_size", "expert_kernels")


class Ports(NamedTuple):
    """They count up from --port, in this order."""

    router: int
    prefill: int
    decode: int
    router_metrics: int
    side_channel: int


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """This script's own, and the flags for both pools."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000, help="of the router; the next four are taken too")
    parser.add_argument("--additional-config", type=json.loads, default={}, help="as JSON; the role is added to it")
    for role in ("prefill", "decode"):
        parser.add_argument(f"--{role}", type=shlex.split, default=[], metavar="'FLAGS'", help="for this pool alone")
    return parser.parse_known_args()


def _additional_config_for(role: str, additional_config: dict[str, Any]) -> str:
    """Adds the role, and leaves out the options that this pool would refuse because it cannot apply them."""
    options = dict(additional_config.get("snug", {}))
    if role == "decode":
        for key in _PREFILL_ONLY_OPTIONS:
            options.pop(key, None)
    elif options.get("experts") != "int4":  # By default a prefill pool keeps the checkpoint's experts.
        for key in _INT4_ONLY_OPTIONS:
            options.pop(key, None)
    options["role"] = role
    return json.dumps(additional_config | {"snug": options})


def _pool_command(role: str, port: int, arguments: argparse.Namespace, shared_flags: list[str]) -> list[str]:
    command = [f"{PROGRAMS}/vllm", "serve", arguments.model, "--quantization", "snug", *shared_flags]
    command += ["--additional-config", _additional_config_for(role, arguments.additional_config)]
    command += arguments.prefill if role == "prefill" else arguments.decode
    command += ["--host", HOST, "--port", str(port)]
    return command


def _router_command(ports: Ports) -> list[str]:
    command = [f"{PROGRAMS}/vllm-router", "--vllm-pd-disaggregation", "--host", HOST, "--port", str(ports.router)]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(ports.router_metrics)]
    command += ["--worker-startup-check-interval", "1"]
    command += ["--prefill", f"http://{HOST}:{ports.prefill}", "--decode", f"http://{HOST}:{ports.decode}"]
    return command


def main() -> None:
    arguments, shared_flags = _parse_arguments()
    if not (PROGRAMS / "vllm-router").exists():
        sys.exit("vllm-router is not installed beside this Python; run: pip install '.[pools]'")
    ports = Ports._make(range(arguments.port, arguments.port + len(Ports._fields)))
    variables = os.environ | _LOOPBACK_VARIABLES | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports.side_channel)}

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then stops everything, as Ctrl-C does.
    processes = {}
    try:
        for role, port in (("prefill", ports.prefill), ("decode", ports.decode)):
            command = _pool_command(role, port, arguments, shared_flags)
            processes[f"The {role} pool"] = subprocess.Popen(command, env=variables)
            print(f"The {role} pool is starting at http://{HOST}:{port}", flush=True)
        processes["The router"] = subprocess.Popen(_router_command(ports))
        print(f"Once both are up, clients use http://{HOST}:{ports.router}/v1", flush=True)

        stopped_pid, _ = os.wait()
        names_by_pid = {process.pid: name for name, process in processes.items()}
        sys.exit(f"{names_by_pid[stopped_pid]} has stopped; see its log above.")
    except KeyboardInterrupt:
        pass
    finally:
        for process in processes.values():
            process.terminate()
        for process in processes.values():
            process.wait()


if __name__ == "__main__":
    main()
