"""An operator's flags, for the offline engine of an experiment."""

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from quant_methods.offline.nesting import TOO_DEEP


def parse_flags(command: str, model: str, flags: list[str]) -> EngineArgs:
    """Uses the server's own parser, so that a whole command line of `vllm serve` can be pasted."""
    parser = make_arg_parser(FlexibleArgumentParser(prog=command))
    try:
        parsed = parser.parse_args([model, *flags])
    except RecursionError:
        raise ValueError(f"An argument is not JSON that vLLM can read: {TOO_DEEP}.") from None
    parsed.model = model
    arguments = EngineArgs.from_cli_args(parsed)
    # No block of an experiment may reach a store, or a router, that real traffic uses.
    arguments.kv_transfer_config = None
    arguments.kv_offloading_size = None
    arguments.kv_events_config = None
    arguments.disable_log_stats = True
    return arguments
