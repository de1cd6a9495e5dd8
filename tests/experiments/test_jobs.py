import json
import os
import signal
import threading
import time

import psutil

from acktr.compute.cores import usable_cores
from acktr.experiments.jobs import Job, run_jobs
from common.commands import ROOT, finish, start_python, wait_until

RECEIVE = (
    f"import os, sys, time; sys.path.append({str(ROOT)!r}); import acktr.experiments.jobs as j; job = j.receive_job(); "
)


def planned(folder, count):
    return [Job(f"seed {seed}", "Env-v0", 1, {"seed": seed}, folder / str(seed)) for seed in range(count)]


def test_jobs_get_cores_of_their_own_and_a_failure_stops_no_other(tmp_path, capsys):
    jobs = planned(tmp_path, 3)
    code = RECEIVE + "print(j.usable_cores(), flush=True); 1 / job.settings['seed']"
    assert run_jobs(jobs, 2, ["-c", code]) == (jobs[:1], [])
    err = capsys.readouterr().err
    assert all(text in err for text in ("seed 0: failed with status 1. ZeroDivisionError", "seed 2: finished"))
    first, second = (json.loads(job.log_file.read_text().splitlines()[0]) for job in jobs[:2])
    assert sorted(first + second) == usable_cores() or len(usable_cores()) == 1


def test_a_signal_stops_the_runs_under_way_and_starts_no_more(tmp_path):
    jobs = planned(tmp_path, 2)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    assert run_jobs(jobs, 1, ["-c", "import time; time.sleep(60); print('not stopped')"]) == ([], [signal.SIGINT])
    assert jobs[0].log_file.read_text() == ""
    assert not jobs[1].log_file.exists()


def test_a_run_does_not_outlive_a_parent_that_is_killed(tmp_path):
    child = RECEIVE + "print('ready', flush=True); time.sleep(60)"
    job = f"j.Job('a', 'Env-v0', 1, dict(), j.Path({str(tmp_path)!r}))"
    parent = start_python("-c", f"import acktr.experiments.jobs as j; j.run_jobs([{job}], 1, ['-c', {child!r}])")
    wait_until(lambda: (tmp_path / "output.txt").exists() and (tmp_path / "output.txt").read_text(), parent)
    (run,) = psutil.Process(parent.pid).children()
    parent.kill()
    finish(parent)
    deadline = time.monotonic() + 30
    while is_alive(run) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(run)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
