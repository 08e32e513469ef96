"""Threads, forks, imports, environment variables and memory, mostly in fresh interpreters."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pydecode
from tests import backends
from tests.fresh_process import linux_only, run


@pytest.fixture(scope="module")
def digest():
    """Find what work() gives in an interpreter that does nothing else."""
    return run("print(work())", OMP_NUM_THREADS="1")[0]


def test_a_child_forked_after_threaded_use_gives_the_same_results(digest):
    code = """
        print(work(), flush=True)
        print_from_a_fork(work)
        print_from_a_fork(lambda: sys.modules["pydecode"].set_num_threads(2) or work())
        print(work())
    """
    assert run(code) == [digest] * 4


def test_forked_children_draw_fresh_entropy():
    code = """
        import pydecode
        draw = lambda: pydecode.sample(np.zeros((8, 1000))).tobytes().hex()
        print(draw(), flush=True)
        print_from_a_fork(draw)
        print_from_a_fork(draw)
        print(draw())
    """
    assert len(set(run(code))) == 4


def test_torch_first_changes_nothing_even_across_forks(digest):
    pytest.importorskip("torch")
    code = """
        import torch
        torch.ones(4_000_000).exp().sum()  # Starts torch's OpenMP threads.
        print_from_a_fork(work)  # The child is the first to import pydecode.
        import pydecode
        print_from_a_fork(work)
        print(work())
        pydecode.set_num_threads(1)
        work()
        print(torch.get_num_threads())
    """
    assert run(code) == [digest] * 3 + ["2"]


def test_torch_afterwards_changes_nothing(digest):
    pytest.importorskip("torch")
    code = """
        print(work())
        import pydecode, torch
        torch.set_num_threads(1)
        assert (torch.ones(300, 300) @ torch.ones(300, 300)).eq(300).all()
        print(work(), pydecode.get_num_threads())
    """
    assert run(code) == [digest, digest, *run("import pydecode; print(pydecode.get_num_threads())")]


@pytest.mark.parametrize("first", ["", "work()"])
def test_scipy_before_or_after_changes_nothing(digest, first):
    code = f"""
        {first}
        import scipy.linalg.blas
        ones = np.ones((300, 300), np.float32)
        assert (scipy.linalg.blas.sgemm(1, ones, ones) == 300).all()
        print(work(), scipy.linalg.blas.sasum(ones.ravel()))
    """
    assert run(code) == [digest, "90000.0"]


def test_the_package_imports_no_extra():
    extras = {"torch", "transformers", "scipy", "scipy_openblas32", "ml_dtypes", "matplotlib"}
    assert extras.isdisjoint(run("work(); print(*sys.modules)"))


@linux_only
def test_openblas_is_opened_on_first_use_and_stays_private():
    code = """
        import ctypes, pydecode
        loaded = lambda: "pydecode/_openblas" in open("/proc/self/maps").read()
        pydecode.sample([0, 1])
        print(loaded())
        pydecode.log_softmax([0, 1])
        print(loaded(), hasattr(ctypes.CDLL(None), "scipy_cblas_sasum"))
    """
    assert run(code, PYDECODE_OPENBLAS=None) == ["False", "True", "False"]


def test_the_environment_forces_an_instruction_set(isa):
    assert run("import pydecode; print(pydecode.info()['isa'])", PYDECODE_ISA=isa) == [isa]


@pytest.mark.parametrize(
    "name", sorted({"avx2", "avx512", "avx512_bf16", "neon", "mmx"} - set(backends.ISAS))
)
def test_an_instruction_set_that_the_cpu_lacks_is_an_error(name):
    with pytest.raises(ChildProcessError, match=f"status 1:(?s:.*)PYDECODE_ISA.*{name}"):
        run("work()", PYDECODE_ISA=name)


def test_a_missing_openblas_is_named_and_does_not_stop_sampling(tmp_path):
    code = """
        import pydecode
        assert pydecode.sample([0, 99]) == 1
        try:
            pydecode.log_softmax([0, 1])
        except Exception as error:
            print(error)
    """
    message = " ".join(run(code, PYDECODE_OPENBLAS=str(tmp_path / "absent.so")))
    assert "PYDECODE_OPENBLAS" in message
    assert "absent.so" in message


@linux_only
def test_the_environment_names_another_openblas_with_plain_symbols(tmp_path):
    """The stand-in doubles each sum, which shows that it was the one called."""
    (tmp_path / "blas.c").write_text("""
        float cblas_sasum(int n, const float *x, int step) {
            float sum = 0;
            for (int i = 0; i < n; i++) sum += x[i * step];
            return 2 * sum;
        }
        void openblas_set_num_threads(int n) { (void)n; }
        const char *openblas_get_config(void) { return "stand-in"; }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "blas.so", "blas.c"], cwd=tmp_path, check=True)
    code = "import pydecode; print(pydecode.logsumexp(np.zeros(4096)), *pydecode.info().values())"
    total, *info = run(code, PYDECODE_OPENBLAS=str(tmp_path / "blas.so"))
    assert float(total) == pytest.approx(np.log(2 * 4096))
    assert "stand-in" in info


@linux_only
def test_the_default_thread_count_respects_the_environment_and_affinity():
    report = "import pydecode; print(pydecode.get_num_threads())"
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert run(report, OMP_NUM_THREADS="1") == run(pin + report, OMP_NUM_THREADS=None) == ["1"]


@linux_only
@pytest.mark.skipif(not pydecode.info()["openmp"], reason="built without OpenMP")
def test_large_work_starts_a_second_thread_and_small_work_does_not():
    code = """
        import pydecode
        threads = lambda: len(os.listdir("/proc/self/task"))
        before = threads()
        pydecode.sample(np.zeros((2, 64)))
        print(threads() - before)
        pydecode.sample(np.zeros((32, 50_000), np.float32))
        print(threads() - before, pydecode.get_num_threads())
    """
    assert run(code) == ["0", "1", "2"]


@linux_only
@pytest.mark.parametrize(
    ("dynamic", "keeps", "shrinks"),
    [(None, False, True), ("FALSE", False, False), (None, True, False)],
)
def test_a_team_on_one_core_leaves_a_thread_out_unless_told_not_to(dynamic, keeps, shrinks):
    has_gnu_openmp = "import pydecode; print('libgomp' in open('/proc/self/maps').read())"
    if len(os.sched_getaffinity(0)) < 2 or run(has_gnu_openmp) != ["True"]:
        pytest.skip("it needs threads that spin as GNU OpenMP's do on a core each")
    # On one core, a job that waits for both threads takes a switch between them.
    code = f"""
        import resource
        from pydecode import _core

        _core.keep_whole_team({keeps})
        rng = np.random.default_rng(0)
        x, weight = rng.standard_normal((1, 256), "f"), rng.standard_normal((256, 256), "f")
        alone, outputs = np.empty((1, 256), "f"), np.zeros((200, 1, 256), "f")
        linear = _core.Linear(weight, None, False)
        _core.product(x, linear, alone, 1)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        switches = lambda usage: usage.ru_nvcsw + usage.ru_nivcsw
        before = switches(resource.getrusage(resource.RUSAGE_SELF))
        for out in outputs:
            _core.product(x, linear, out, 2)
        assert (outputs == alone).all()
        print((switches(resource.getrusage(resource.RUSAGE_SELF)) - before) / len(outputs))
    """
    unset = dict.fromkeys(["OMP_THREAD_LIMIT", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_SPINCOUNT"])
    (switches_per_job,) = run(code, OMP_DYNAMIC=dynamic, OMP_WAIT_POLICY="active", **unset)
    if shrinks:
        assert float(switches_per_job) < 0.5
    else:
        assert float(switches_per_job) >= 1


@pytest.mark.parametrize(("error", "count"), [(ValueError, 0), (ValueError, -1), (TypeError, "2")])
def test_a_bad_thread_count_is_refused(error, count):
    before = pydecode.get_num_threads()
    with pytest.raises(error):
        pydecode.set_num_threads(count)
    assert pydecode.get_num_threads() == before


def test_more_python_threads_than_openblas_allows_get_their_own_results(rng):
    logits = rng.standard_normal((100, 2, 20_000), np.float32)

    def work(rows):
        return pydecode.sample(rows, seed=1, top_p=0.9), pydecode.logsumexp(rows)

    with ThreadPoolExecutor(100) as pool:
        assert_array_equal(list(pool.map(work, logits)), [work(rows) for rows in logits])


def test_threads_that_share_a_sampler_take_turns_or_are_refused(rng):
    logits = rng.standard_normal((4, 50_000), np.float32)
    shared, alone = (pydecode.Sampler(seed=1, presence_penalty=1, top_p=0.9) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        errors = [job.exception() for job in [pool.submit(shared.step, logits) for _ in range(60)]]
    assert all(error is None or isinstance(error, RuntimeError) for error in errors)
    for _ in range(errors.count(None)):
        alone.step(logits)
    assert_array_equal(shared.generated, alone.generated)


@linux_only
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_steps_memory_does_not_grow_with_the_batch(dtype):
    """Even one float per 64-token block of each row would take 2 MiB here."""
    code = f"""
        import ml_dtypes, pydecode

        def peak():
            return next(int(x.split()[1]) for x in open("/proc/self/status") if "VmHWM" in x)

        settings = dict(seed=0, temperature=0.7, top_p=0.9, repetition_penalty=1.2)
        logits = np.empty((256, 2, 131_072), "{dtype}")[:, -1]
        logits[:] = np.random.default_rng(0).normal(size=131_072)
        mask = np.full((256, 4096), -2, np.int32)
        small, large = (pydecode.Sampler(prompt=[[1, 2]] * n, **settings) for n in (16, 256))
        small.step(logits[:16], mask[:16])
        before = peak()
        large.step(logits, mask)
        pydecode.sample(logits, top_k=50)
        print(peak() - before)
        control = np.ones(2**21, np.uint8)
        print(peak() - before)
    """
    # AddressSanitizer would otherwise hold on to memory that was freed.
    options = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"
    growth_kib, control_kib = map(int, run(code, ASAN_OPTIONS=options))
    assert growth_kib < 1024 < control_kib


@pytest.mark.parametrize(
    "make",
    ["Sampler(order=[wait])", "BeamSearch([[0]], num_beams=2, max_new_tokens=9, stop_fn=wait)"],
)
def test_a_child_forked_during_another_threads_step_gets_an_error_and_does_not_hang(make):
    code = f"""
        import pydecode, threading
        inside, forked = threading.Event(), threading.Event()

        def wait(first, second):
            inside.set()
            forked.wait()
            return first >= 0

        def child():
            signal.alarm(10)
            try:
                busy.step([[0.0, 1.0]])
            except RuntimeError as error:
                return f"{{'forked' in str(error)}} {{idle.step([0.0, 1.0])}}"

        busy, idle = pydecode.{make}, pydecode.Sampler(temperature=0)
        threading.Thread(target=busy.step, args=([[0.0, 1.0]],), daemon=True).start()
        inside.wait()
        print_from_a_fork(child)
        forked.set()
    """
    assert run(code) == ["True", "1"]
