"""Build the C extension and vendor OpenBLAS. The metadata is in pyproject.toml."""

import importlib.metadata
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError, SetupError

COMPILE_FLAGS = [
    "-std=gnu11",
    "-O3",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
]

# These would change which token a seed gives, or tie the build to this CPU. At link time, the
# first three also switch off denormals for the whole process.
FORBIDDEN_FLAGS = {
    "-Ofast",
    "-ffast-math",
    "-funsafe-math-optimizations",
    "-fassociative-math",
    "-ffinite-math-only",
    "-fno-signed-zeros",
    "-freciprocal-math",
    "-march=native",
    "-mcpu=native",
}

# Pairs of compile and link flags. The second is for Apple's clang with a separate libomp.
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]
OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"


def c_files(pattern):
    return sorted(path.as_posix() for path in Path("csrc").rglob(pattern))


def openblas_files():
    """Return the shared libraries and the licence of the scipy-openblas32 wheel.

    They are found through its metadata, because importing the package loads the library.
    """
    try:
        files = importlib.metadata.files("scipy-openblas32")
    except importlib.metadata.PackageNotFoundError:
        raise SetupError(
            "the build needs scipy-openblas32. Build with `pip install .`, which fetches it, or "
            "install the version that pyproject.toml names."
        ) from None
    return [
        Path(file.locate())
        for file in files
        if {".so", ".dylib"} & set(file.suffixes) or file.name.startswith("LICENSE")
    ]


class BuildExtension(build_ext):
    """Compile in parallel with safe flags, and put OpenBLAS beside the extension."""

    def run(self):
        super().run()
        for source, target in self.vendored_files().items():
            self.mkpath(str(target.parent))
            self.copy_file(str(source), str(target))

    def get_outputs(self):
        return super().get_outputs() + [str(path) for path in self.vendored_files().values()]

    def vendored_files(self):
        folder = Path(self.get_ext_fullpath("pydecode._core")).parent / "_openblas"
        return {source: folder / source.name for source in openblas_files()}

    def build_extension(self, extension):
        for name in ("compiler_so", "linker_so"):
            command = getattr(self.compiler, name)
            self.compiler.set_executable(name, [x for x in command if x not in FORBIDDEN_FLAGS])
        compile_flags, link_flags = self.openmp_flags()
        extension.extra_compile_args += compile_flags
        extension.extra_link_args += link_flags
        extension.depends.append(self.record_flags(extension))
        self.compile_in_parallel()
        super().build_extension(extension)

    def openmp_flags(self):
        if os.environ.get("PYDECODE_NO_OPENMP", "0") not in ("", "0"):
            return [], []
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(OPENMP_PROBE)
            for compile_flags, link_flags in OPENMP_FLAGS:
                try:
                    objects = self.compiler.compile(
                        [str(source)], output_dir=folder, extra_postargs=compile_flags
                    )
                    self.compiler.link_shared_object(
                        objects, "probe.so", output_dir=folder, extra_postargs=link_flags
                    )
                except (CompileError, LinkError):
                    continue
                return compile_flags, link_flags
        self.warn("this compiler has no OpenMP: pydecode will run on one thread")
        return [], []

    def record_flags(self, extension):
        """Return a file that changes when the commands do, so that new flags cause a rebuild."""
        commands = self.compiler.compiler_so + self.compiler.linker_so
        text = " ".join(commands + extension.extra_compile_args + extension.include_dirs)
        record = Path(self.build_temp, "flags.txt")
        if not record.exists() or record.read_text() != text:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(text)
        return str(record)

    def compile_in_parallel(self):
        """Compile the stale sources side by side; setuptools takes them all, one by one."""
        compile_sources = self.compiler.compile

        def compile_one(source, options):
            (target,) = self.compiler.object_filenames([source], output_dir=options["output_dir"])
            changed = max(Path(path).stat().st_mtime for path in [source, *options["depends"]])
            if self.force or not Path(target).exists() or Path(target).stat().st_mtime <= changed:
                compile_sources([source], **options)
            return target

        def compile_all(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_one(source, options), sources))

        self.compiler.compile = compile_all


core = Extension(
    "pydecode._core",
    sources=c_files("*.c"),
    depends=c_files("*.h") + c_files("*.inc"),
    include_dirs=["csrc", numpy.get_include()],
    define_macros=[
        ("Py_LIMITED_API", "0x030B0000"),
        ("NPY_NO_DEPRECATED_API", "NPY_1_25_API_VERSION"),
        ("NPY_TARGET_VERSION", "NPY_1_25_API_VERSION"),  # NumPy 1.26 has the C API of 1.25.
    ],
    libraries=["m", "dl"] if sys.platform == "linux" else ["m"],
    extra_compile_args=COMPILE_FLAGS,
    py_limited_api=True,
)

setup(
    ext_modules=[core],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
