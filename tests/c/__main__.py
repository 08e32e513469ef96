"""Build the C tests for each target, and run them on cases drawn by the oracle."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.c.case_file import write_cases

ROOT = Path(__file__).parents[2]
SOURCES = [
    *sorted(ROOT.glob("csrc/kernels/*.c")),
    *sorted(ROOT.glob("csrc/decode/*.c")),
    *sorted(ROOT.glob("csrc/beam/*.c")),
    *sorted(ROOT.glob("csrc/model/*.c")),
    ROOT / "csrc/batch/crowding.c",
    *sorted(ROOT.glob("tests/c/*.c")),
]
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", f"-I{ROOT / 'csrc'}"]
EMULATED_AVX512 = [
    "-mavx2",
    "-mfma",
    "-mf16c",
    "-Wno-psabi",
    "-include",
    "tests/c/emulated_avx512.h",
]


@dataclass
class Target:
    """One build of the test program, and how to run it."""

    flags: list[str]
    compiler: str = "gcc"
    file_flags: dict[str, list[str]] = field(default_factory=dict)
    emulator: list[str] = field(default_factory=list)
    only: list[str] = field(default_factory=list)  # By default, each instruction set of the CPU.


TARGETS = {
    "native": Target(["-O3"]),
    "sanitized": Target(
        ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    ),
    "neon": Target(
        ["-O3"],
        "aarch64-linux-gnu-gcc",
        emulator=["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
        only=["neon"],
    ),
    "avx512": Target(["-O1", "-DEMULATE_AVX512"], file_flags={"avx512.c": EMULATED_AVX512}),
}


def build(target, folder):
    def compile_one(source):
        output = folder / f"{source.parent.name}_{source.stem}.o"
        flags = FLAGS + target.flags + target.file_flags.get(source.name, [])
        subprocess.run([target.compiler, *flags, "-c", source, "-o", output], cwd=ROOT, check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, SOURCES))
    program = folder / "core_tests"
    link = [target.compiler, *target.flags, *objects, "-lm", "-ldl", "-o", program]
    subprocess.run(link, check=True)
    return program


def run(target, cases, folder):
    """Return the number of tests that passed and that failed. A crash counts as a failure."""
    command = [*target.emulator, build(target, folder), cases, *target.only]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(result.stdout, end="", flush=True)
    verdicts = [line.partition(" ")[0] for line in result.stdout.splitlines()]
    if result.returncode and "FAILED" not in verdicts:
        print(f"FAILED: the program ended with status {result.returncode}", flush=True)
        verdicts.append("FAILED")
    return verdicts.count("ok"), verdicts.count("FAILED")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.c", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; by default, all")
    names = parser.parse_args().targets or list(TARGETS)
    if unknown := [name for name in names if name not in TARGETS]:
        parser.error(f"no such target: {', '.join(unknown)}")
    counts = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_cases(folder / "cases")
        for name in names:
            print(f"-- {name}", flush=True)
            try:
                counts.append(run(TARGETS[name], folder / "cases", folder))
            except (FileNotFoundError, subprocess.CalledProcessError) as error:
                print(f"FAILED: {error}\ndocs/development.md lists the tools that this needs.")
                counts.append((0, 1))
    passed, failed = map(sum, zip(*counts, strict=True))
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
