"""The end of a process, forks, and `gradhealth run`."""

from pathlib import Path

import mlflow
import pytest

from mlflow_gradhealth.export.spool import Spool
from tests.faults.support import assert_every_row_once, only_run, runs, spools, stored

START = "writer.FIRST_UPLOAD_SECONDS = 999; autolog()"


@pytest.mark.parametrize(
    ("source", "code", "status"),
    [
        ("job.train(60)", 0, "FINISHED"),
        ("job.train(60); 1 / 0", 1, "FAILED"),
        ("mlflow.start_run(); job.train(60)", 0, "FINISHED"),
        ("import threading; threading.Thread(target=lambda: (time.sleep(0.2), job.train(60))).start()", 0, "FINISHED"),
    ],
    ids=["our run", "an exception", "a run left open", "a thread that outlives the script"],
)
def test_the_exit_flushes_and_ends_the_run(server, trainer, source, code, status):
    process = trainer(f"{START}; {source}").ends(code)
    run = only_run()
    assert (run.info.status, run.data.tags["gradhealth.status"], process.warnings) == (status, "healthy", [])
    assert_every_row_once(run.info.run_id)
    assert not spools()
    assert "start_run" in source or process.stdout == ""


def test_the_exit_works_where_no_thread_can_start_then(trainer):
    """As from Python 3.12."""
    trainer(f"""
        import atexit, threading

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        {START}
        job.train(60)
        atexit.register(setattr, threading.Thread, "start", refuse)
    """).ends()
    assert only_run().info.status == "FINISHED"
    assert_every_row_once(only_run().info.run_id)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit('no data')", "FAILED"),
        ("with contextlib.suppress(SystemExit): sys.exit(1)", "FINISHED"),
        (
            "worker = forks.Process(target=lambda: [job.train(3), 1 / 0]); worker.start(); worker.join()",
            "FAILED",
        ),
    ],
)
def test_a_failure_that_prints_no_uncaught_exception(trainer, ending, status):
    source = f"""
        import contextlib, multiprocessing, sys
        autolog()
        forks = multiprocessing.get_context("fork")
        job.train({0 if "worker" in ending else 3})
        {ending}
    """
    trainer(source).ends(1 if "no data" in ending else 0)
    assert only_run().info.status == status


def test_a_script_that_never_trains_gets_no_run(trainer):
    assert trainer("autolog(); job.model(job.inputs)").ends().stderr == ""
    assert not runs()


def test_a_script_may_change_its_folder_after_starting_a_run_in_a_relative_database(workspace, trainer):
    trainer(f"""
        os.chdir("..")
        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        {START}
        with mlflow.start_run():
            os.chdir("tmp")
            job.train(60)
    """).ends()
    assert not (workspace / "tmp" / "mlflow.db").exists()
    assert_every_row_once(only_run().info.run_id)


def test_a_fork_neither_writes_to_its_parents_run_nor_ends_it(trainer):
    process = trainer(f"""
        import sys

        {START}
        job.train(30)
        spooled()
        for leave in (sys.exit, os._exit):
            if not os.fork():
                leave(0)
            os.wait()
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
        pause("forked")
        job.train(30)
    """)
    process.told("forked")
    assert only_run().info.status == "RUNNING"
    assert not [spool for spool in Spool.on_disk(mlflow.get_tracking_uri()) if spool.claim()]
    process.go("forked")
    assert not process.ends().warnings
    assert_every_row_once(only_run().info.run_id)


def test_forked_workers_that_train_get_runs_of_their_own(server, trainer):
    process = trainer(f"""
        import multiprocessing

        {START}
        job.train(3)
        flush()
        for steps in (5, 7):
            worker = multiprocessing.get_context("fork").Process(target=lambda: Job().train(steps))
            worker.start()
            worker.join()
        job.train(1)
    """).ends()
    assert not process.warnings
    assert [(run.info.status, len(stored(run.info.run_id))) for run in runs()] == [("FINISHED", n) for n in (4, 5, 7)]
    assert not spools()


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("", 0, "FINISHED"),
        ("sys.exit(0)", 0, "FINISHED"),
        ("sys.exit(3)", 3, "FAILED"),
        ("open('absent')", 1, "FAILED"),
    ],
)
def test_gradhealth_run_records_a_script_that_knows_nothing_of_us(workspace, trainer, ending, code, status):
    Path("project").mkdir()
    Path("project/sibling.py").write_text("from tests.faults.script import Job, tell")
    Path("project/train.py").write_text(
        f"import sys\nfrom sibling import *\n\ntell(argv=sys.argv[1:], name=__name__)\nJob().train(60)\n{ending}"
    )
    process = trainer("""
        from mlflow_gradhealth.cli import main

        main(["run", "../project/train.py", "--help", "-x", "a b"])
    """).ends(code)
    assert (process.told("argv"), process.told("name")) == (["--help", "-x", "a b"], "__main__")
    assert ("FileNotFoundError" in process.stderr) == (code == 1)
    assert (only_run().info.run_name, only_run().info.status) == ("train", status)
    assert_every_row_once(only_run().info.run_id)


def test_a_pool_workers_run_is_ended_whole_when_the_pool_is(server, trainer):
    trainer("""
        import multiprocessing, sys

        autolog()
        sys.modules["__main__"].work = work = lambda steps: job.train(steps)
        work.__module__, work.__qualname__ = "__main__", "work"
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, [30, 30])
    """).ends()
    run = only_run()
    assert (run.info.status, run.data.tags["gradhealth.status"]) == ("FINISHED", "healthy")
    assert_every_row_once(run.info.run_id)
