"""Starts a prefill pool, a decode pool and vllm-router on the loopback address. Other arguments go to both pools."""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from engine_ext.cli.engines import revision_flags
from quant_methods.options import given_options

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # Or --prefill would take an argument of vLLM's that begins alike.
    parser.add_argument("--port", type=int, default=8000, help="of the router; the next four are taken too")
    parser.add_argument("--additional-config", type=json.loads, default={}, help="as JSON; the role is added to it")
    for role in ("prefill", "decode"):
        parser.add_argument(f"--{role}", type=shlex.split, default=[], metavar="'FLAGS'", help="for this pool alone")


def _require_startable(arguments: argparse.Namespace, ports: Ports) -> None:
    """Each pool would find these only after it has loaded its weights."""
    if not (PROGRAMS / "vllm-router").exists():
        raise ValueError("vllm-router is not installed beside this Python; install vllm-snug with its extra [pools].")
    if not isinstance(arguments.additional_config, dict):
        raise ValueError("--additional-config must be a JSON object.")
    if "role" in (given_options(arguments.additional_config) or {}):
        raise ValueError('Each pool gets its own "role"; remove it from --additional-config.')
    flags = [*arguments.engine_flags, *arguments.prefill, *arguments.decode]
    if any(flag.partition("=")[0] == "--host" for flag in flags):
        raise ValueError(f"It serves only on {HOST}; remove --host, or start each pool with vllm serve.")
    for port in ports:
        try:
            socket.create_server((HOST, port)).close()
        except (OSError, OverflowError):
            raise ValueError(
                f"It needs the ports {ports[0]} to {ports[-1]}, and cannot have {port}; change --port."
            ) from None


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


def serve(arguments: argparse.Namespace) -> None:
    """Returns when it is interrupted."""
    ports = Ports._make(range(arguments.port, arguments.port + len(Ports._fields)))
    _require_startable(arguments, ports)
    shared_flags = arguments.engine_flags + revision_flags(arguments)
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
        raise ValueError(f"{names_by_pid[stopped_pid]} has stopped; see its log above.")
    except KeyboardInterrupt:
        pass
    finally:
        for process in processes.values():
            process.terminate()
        for process in processes.values():
            process.wait()
