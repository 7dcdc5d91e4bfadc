"""A thread or a process counts as a reader if it produces input in a pause, and not because it wakes up."""

import collections
import contextlib
import ctypes
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console
from rich.progress import Progress

from factorbench.conductor.launching import environment
from factorbench.protocol import Rest
from factorbench.worker import background
from factorbench.worker.background import Background
from tests import support

CHANNEL = SimpleNamespace(connection=SimpleNamespace(fileno=lambda: -1))
THREAD, PROCESS = "another thread went on working", "a child process went on working"


@pytest.fixture
def watcher(monkeypatch):
    """Return a `Background` that sees nothing of the test runner's own threads, children and pipes."""
    made = Background(CHANNEL, has_peers=False)
    find, runners = made._find_tasks, {task.id for task in made._find_tasks()}
    monkeypatch.setattr(made, "_find_tasks", lambda: [task for task in find() if task.id not in runners])
    monkeypatch.setattr(made, "_count_unread_bytes", dict)
    return made


@contextlib.contextmanager
def repeating(action, *arguments):
    """Call `action` on a thread every 10 ms, and give a function that waits for its next three calls."""
    state = SimpleNamespace(calls=0, stopped=False)

    def run():
        while not state.stopped:
            time.sleep(0.01)
            action(*arguments)
            state.calls += 1

    def wait():
        goal = state.calls + 3
        while state.calls < goal:
            time.sleep(0.005)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        wait()
        yield wait
    finally:
        state.stopped = True
        thread.join()


def seen_in_a_pause(watcher, wait):
    watcher.begin_pause(0)
    wait()
    return watcher.end_pause()


def keep_busy():
    until = time.thread_time() + 0.03
    while time.thread_time() < until:
        pass


@pytest.mark.parametrize(
    ("action", "make_argument", "seen"),
    [
        (lambda ready: ready.put(1), queue.Queue, THREAD),
        (lambda ready: ready.put(1), queue.SimpleQueue, THREAD),
        (lambda ready: ready.put(1), queue.LifoQueue, THREAD),
        (lambda ready: ready.append(1), collections.deque, THREAD),
        (lambda ready: ready.release(), threading.Semaphore, THREAD),
        (lambda cache: cache.append((np.ones(2), 1)), list, THREAD),
        (lambda loader: setattr(loader, "batch", np.ones(2)), SimpleNamespace, THREAD),
        (lambda _: keep_busy(), list, THREAD),
        (lambda path: path.write_bytes(bytes(100_000)), lambda: Path("/dev/null"), THREAD),
        (lambda _: None, list, None),
        (lambda readings: readings.append(time.time()), list, None),
        (lambda readings: readings.append({"used": 1}), lambda: collections.deque(maxlen=1000), None),
        (lambda path: path.write_text("still alive\n"), lambda: Path("/dev/null"), None),
        (lambda idle: idle.empty(), queue.Queue, None),
    ],
)
def test_a_thread_is_a_reader_if_it_leaves_input_or_is_busy(watcher, action, make_argument, seen):
    with repeating(action, make_argument()) as wait:
        assert seen_in_a_pause(watcher, wait) == seen


def test_a_list_that_the_loop_takes_from_is_a_queue(watcher):
    with repeating(list.append, batches := [], "a sentence") as wait:
        seen_in_a_pause(watcher, wait)
        batches.clear()
        assert seen_in_a_pause(watcher, wait) == THREAD


def test_a_future_that_finishes_in_the_pause_is_input(watcher):
    started, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(lambda: [started.set(), may_end.wait()])
        started.wait()
        assert seen_in_a_pause(watcher, lambda: (may_end.set(), batch.result(), time.sleep(0.02))) == THREAD


def test_a_progress_bar_is_no_reader(watcher):
    with open("/dev/null", "w") as nowhere, Progress(console=Console(file=nowhere, force_terminal=True)) as bar:
        bar.add_task("training")
        assert watcher.rest(Rest(0.35)).at_work is None


@pytest.mark.parametrize(("is_taken", "seen"), [(True, None), (False, "input went on arriving in a pipe or socket")])
def test_a_heartbeat_that_another_thread_takes_is_no_input(watcher, monkeypatch, is_taken, seen):
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(watcher, "_count_unread_bytes", lambda: {ours.fileno(): 0})

    def arrive():
        theirs.send(b"ping")
        monkeypatch.setattr(background.time, "sleep", lambda _: is_taken and ours.recv(4))

    with ours, theirs:
        assert seen_in_a_pause(watcher, arrive) == seen


def test_a_watchdog_is_not_waited_for_as_if_it_filled_a_queue(watcher):
    with repeating(time.time):
        assert watcher.seconds_until_quiet(0.1, 1) == 0


@pytest.mark.parametrize(
    ("shares", "unread_bytes", "seen"), [("mmap.mmap(-1, 4096)", 0, PROCESS), ("None", 100, PROCESS), ("None", 0, None)]
)
def test_a_process_that_wakes_is_a_reader_only_if_it_can_leave_input(watcher, monkeypatch, shares, unread_bytes, seen):
    monkeypatch.setattr(watcher, "_count_unread_bytes", lambda: {999: unread_bytes})
    code = f"import mmap, time\nring = {shares}\nprint(flush=True)\nwhile True: time.sleep(0.01)"
    with subprocess.Popen([sys.executable, "-Sc", code], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            assert watcher.rest(Rest(5 if seen else 0.2)).at_work == seen
        finally:
            child.kill()


@pytest.mark.framework
def test_the_pool_that_inductor_starts_for_cuda_is_no_reader(watcher, monkeypatch):
    from torch._inductor.compile_worker import subproc_pool

    monkeypatch.setattr(subproc_pool, "_SIDECAR_HEALTH_POLL_SECONDS", 0.01)
    monkeypatch.setattr(subproc_pool, "torch_key", bytes)
    pool = subproc_pool.SubprocPool(1)
    try:
        # Its process is importing torch all this time.
        assert seen_in_a_pause(watcher, lambda: time.sleep(0.3)) is None
    finally:
        pool.running = False
        pool.process.kill()
        pool.process.wait()


NATIVE_POLLER = """
#define _GNU_SOURCE
#include <pthread.h>
#include <unistd.h>
static pthread_t thread;
static void *poll_for_ever(void *unused) { for (;;) usleep(10000); }
void start(int named) {
    pthread_create(&thread, 0, poll_for_ever, 0);
    if (named) pthread_setname_np(thread, "NCCL Service 0");
}
void stop(void) { pthread_cancel(thread); pthread_join(thread, 0); }
"""


@pytest.fixture(scope="module")
def poller(tmp_path_factory):
    """Return a library whose native thread polls as NCCL's service thread does."""
    library = tmp_path_factory.mktemp("poller") / "poller.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", "-xc", "-o", library, "-"], input=NATIVE_POLLER.encode(), check=True
    )
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize(
    ("tensorflow_ran", "launched_by_us", "seen"),
    [(True, True, None), (False, False, None), (True, False, "a native thread went on working")],
)
def test_nccls_threads_are_not_taken_for_tensorflows(
    watcher, poller, monkeypatch, tensorflow_ran, launched_by_us, seen
):
    (entry,) = support.planned("workloads: [{name: mine, command: ['true']}]", support.host(1)).entries
    variables = environment.for_rank(entry.cell, {}) if launched_by_us else {}
    context = SimpleNamespace(_context=object() if tensorflow_ran else None)
    modules = {"tensorflow": None, "tensorflow.python.eager.context": context}
    monkeypatch.setattr(background, "sys", SimpleNamespace(**vars(sys) | {"modules": modules}))
    poller.start(variables.get("NCCL_SET_THREAD_NAME") == "1")
    try:
        assert watcher.rest(Rest(5 if seen else 0.1)).at_work == seen
    finally:
        poller.stop()


@pytest.mark.framework
def test_tensorflow_counts_as_a_loader_once_it_has_a_data_set():
    support.needs_tensorflow_here().data.Dataset.range(1)
    assert background._has_native_loader()
