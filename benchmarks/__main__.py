"""Time pydecode beside its peers, and print Markdown tables."""

import argparse
import importlib.util
import inspect
import os
import sys
import time

import pydecode
from benchmarks import logits, machine, report, samplers, timing
from benchmarks.options import Options
from benchmarks.sections import SECTIONS

SMALLEST_VOCAB = 64  # Room for every workload's top_k.
QUIET_SHARE = 0.9  # With less of a core than this, the run was competing for it.


def main(argv: list[str] | None = None) -> None:
    """Run the chosen sections, printing each table as it is finished."""
    arguments = _parse(argv)
    if arguments.device and (lack := machine.lacking_device(arguments.device)):
        sys.exit(f"Cannot run on {arguments.device}: {lack}. Without --device, the CPU is timed.")
    peer_versions = {} if arguments.no_peers else samplers.installed_peers()
    if not arguments.device:
        pydecode.set_num_threads(1)
        if peer_versions and importlib.util.find_spec("torch"):
            import torch

            torch.set_num_threads(1)
    options = Options(
        words=tuple(arguments.cases),
        peers=tuple(peer_versions),
        rounds=arguments.rounds,
        vocab=arguments.vocab,
        cpu_time=arguments.cpu_time,
        all_turns=arguments.all_turns,
        device=arguments.device,
    )
    print(machine.describe(options, peer_versions), flush=True)

    measured: list[report.Row] = []
    for name in arguments.sections:
        wall, cpu = time.perf_counter(), _cpu_seconds()
        rows = list(SECTIONS[name].rows(options))
        share = (_cpu_seconds() - cpu) / (time.perf_counter() - wall)
        if rows:
            title, _, caption = inspect.getdoc(SECTIONS[name]).partition("\n\n")
            print(f"\n### {title.rstrip('.')}\n\n{caption}\n\n{report.table(rows)}", flush=True)
            if share < QUIET_SHARE and not options.device:  # Waiting for a GPU takes no core.
                print(f"\n**Not reliable:** this table got only {share:.0%} of a core.")
        measured += rows
    if not measured:
        sys.exit(f"No case in {', '.join(arguments.sections)} matches {arguments.cases}.")
    print(f"\n{report.summary(measured)}")


def _cpu_seconds() -> float:
    """Count this process, and those of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "-s",
        "--sections",
        nargs="+",
        choices=SECTIONS,
        metavar="NAME",
        help=f"the tables to print, of: {', '.join(SECTIONS)} (default: all for the CPU)",
    )
    parser.add_argument(
        "--device",
        help="print the device table alone, for a torch device such as cuda or cuda:1",
    )
    parser.add_argument(
        "-k",
        "--cases",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="only the cases whose name holds every TEXT, as in: -k zipf 'batch 32' top_p",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only pydecode and np.argmax")
    parser.add_argument(
        "--cpu-time",
        action="store_true",
        help="count the calling thread's CPU time, for tuning on a busy machine",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=timing.ROUNDS,
        help="rounds to take the median of (default: %(default)s)",
    )
    parser.add_argument(
        "--all-turns",
        action="store_true",
        help="in the engines and hybrids tables, give every turn also to slow contenders",
    )
    parser.add_argument(
        "--vocab",
        type=int,
        default=logits.VOCAB,
        help="length of the zipf and flat rows (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if arguments.vocab < SMALLEST_VOCAB:
        parser.error(f"--vocab must be at least {SMALLEST_VOCAB}, got {arguments.vocab}")
    if arguments.sections is None:
        for_the_cpu = [name for name in SECTIONS if name != "device"]
        arguments.sections = ["device"] if arguments.device else for_the_cpu
    if arguments.device and arguments.sections != ["device"]:
        parser.error("only the device table runs on --device. Leave out --sections")
    if "device" in arguments.sections and not arguments.device:
        parser.error("the device table needs a device, as in: --device cuda")
    if arguments.device and arguments.cpu_time:
        parser.error("--cpu-time would not count the work of a --device")
    return arguments


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as error:
        sys.exit(f'{error}. Real logits and half precision need: pip install ".[hf]"')
    except OSError as error:
        sys.exit(str(error))
