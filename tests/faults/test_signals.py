"""The trainer is killed, or crashes at the worst moment."""

import signal

import pytest

import mlflow_gradhealth
from mlflow_gradhealth.export import writer
from tests.faults.support import assert_every_row_once, charted, only_run, runs, spools, sync, until, uploaded


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_a_killed_trainers_spool_has_all_but_its_last_moments(workspace, trainer, monkeypatch, number):
    monkeypatch.setenv("MLFLOW_GRADHEALTH_SPOOL_DIR", str(workspace / "volume"))
    process = trainer("""
        writer.FIRST_UPLOAD_SECONDS = 999
        autolog()
        job.train(30)
        spooled()
        job.train(30)
        spooled()
        pause("spooled")
    """)
    process.told("spooled")
    process.signal(number)
    process.ends(-number)
    assert writer.SPOOL_SECONDS <= 2.5  # what is lost is a pause of the writer's, and one round
    run_id = only_run().info.run_id
    assert list(workspace.glob("volume/*/*/*.segment"))

    # A reader on this machine finds the rows, and leaves the sending to `sync`.
    assert list(mlflow_gradhealth.history(run_id)["step"]) == list(range(60))
    assert mlflow_gradhealth.diagnose(run_id).attrs["status"] == "unknown"
    assert only_run().data.tags.get("gradhealth.status") != "healthy"
    assert uploaded(run_id)["step"].empty
    sync()
    assert_every_row_once(run_id)
    assert not list(workspace.glob("volume/*/*"))


def test_an_evicted_trainer_loses_only_what_came_after_its_last_upload(workspace, trainer):
    process = trainer(
        """
        autolog()
        job.train(10)
        job.inputs[:] = float("nan")
        while True:
            job.train(1)
            time.sleep(0.02)
        """,
        MLFLOW_GRADHEALTH_SPOOL_DIR=workspace / "pod",
        MLFLOW_GRADHEALTH_STORE_URI=f"sqlite:///{workspace}/pod/store.db",
    )
    run_id = until(lambda: runs() and runs()[0].info.run_id, "the run")
    seen = until(lambda: (steps := charted(run_id)) and steps[-1] > 30 and steps[-1], "uploads, unasked")
    process.signal(signal.SIGTERM)
    process.ends(-signal.SIGTERM)

    steps = list(mlflow_gradhealth.history(run_id)["step"])
    assert steps == list(range(len(steps)))
    assert len(steps) > seen
    assert mlflow_gradhealth.diagnose(run_id).loc[0, ["rule", "step"]].tolist() == ["non-finite", 10]


@pytest.mark.parametrize(
    ("owner", "name", "condition"),
    [
        ("os", "replace", "str(args[1]).endswith('.parquet')"),  # while a chunk is written
        ("Path", "unlink", "args[0].suffix == '.segment'"),  # between sealing and removing the segments
        ("Path", "unlink", "args[0].suffix == '.segment' and next(calls)"),  # with some of them removed
        ("server.Server", "log_metrics", "True"),  # between the upload and the metrics
        ("Path", "rename", "args[1].parent.name == 'sent'"),  # between the metrics and noting that they were sent
    ],
)
def test_a_crash_in_the_middle_of_a_delivery_doubles_nothing(trainer, owner, name, condition):
    trainer(f"""
        import itertools

        writer.FIRST_UPLOAD_SECONDS = 999
        autolog()
        for _ in range(3):
            job.train(20)
            spooled()
        calls, original = itertools.count(), {owner}.{name}

        def crash(*args, **kwargs):
            if {condition}:
                os.kill(os.getpid(), 9)
            return original(*args, **kwargs)

        {owner}.{name} = crash
        flush()
    """).ends(-signal.SIGKILL)
    sync()
    assert_every_row_once(only_run().info.run_id)
    assert not spools()


def test_a_segment_that_a_power_cut_tore_costs_only_its_own_rows(trainer, caplog):
    trainer("""
        writer.FIRST_UPLOAD_SECONDS = 999
        autolog()
        for _ in range(2):
            job.train(30)
            spooled()
        os._exit(0)
    """).ends()
    last = max(spools()[0].glob("*.segment"))
    last.write_bytes(last.read_bytes()[:100])
    sync()
    assert f"{last.name} is damaged" in caplog.text
    assert 30 <= len(mlflow_gradhealth.history(only_run().info.run_id)) < 60


def test_the_users_signal_handlers_stay_theirs(trainer):
    process = trainer("""
        import signal, sys

        def stop(*_):
            mlflow.end_run("KILLED")
            sys.exit(7)

        signal.signal(signal.SIGTERM, stop)
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        autolog()
        job.train(60)
        tell(same=handlers == [signal.getsignal(number) for number in signal.valid_signals()])
        pause("trained")
    """)
    process.told("trained")
    process.signal(signal.SIGTERM)
    assert process.ends(7).told("same")
    assert only_run().info.status == "KILLED"
    assert_every_row_once(only_run().info.run_id)


def test_ctrl_c_ends_the_script_as_ever_and_the_record_is_whole(trainer):
    process = trainer("autolog(); job.train(60); pause('trained')")
    process.told("trained")
    process.signal(signal.SIGINT)
    process.ends(-signal.SIGINT)
    assert "KeyboardInterrupt" in process.stderr
    assert only_run().info.status == "KILLED"
    assert_every_row_once(only_run().info.run_id)


def test_ctrl_c_breaks_into_our_wait_for_a_server(proxy, trainer):
    process = trainer("""
        writer.FIRST_UPLOAD_SECONDS = 999
        autolog()
        job.train(60)
        pause("trained")
        try:
            flush()
        except KeyboardInterrupt:
            pause("interrupted")
        tell(state=job.state())
    """)
    process.told("trained")
    proxy.hang()
    process.go("trained")
    until(proxy.held.is_set)
    process.signal(signal.SIGINT)
    process.told("interrupted")
    proxy.up()
    process.go("interrupted")
    process.ends_unharmed()
    assert_every_row_once(only_run().info.run_id)
