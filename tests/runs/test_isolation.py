import pytest

from rslossbench.errors import UserError
from rslossbench.executors.worker import WorkerCrashError
from rslossbench.runs.isolation import RunJournal

CRASH = WorkerCrashError("Killed.")


def test_journal_attributes_crash_once_single_run_is_active():
    journal = RunJournal(is_active={0: False, 1: True, 2: True})
    journal.record_crash(CRASH)
    assert not journal.allows_overlap
    assert journal.crash_reasons == {}
    journal.record_event((2, True))
    journal.record_crash(CRASH)
    assert journal.crash_reasons == {2: "Killed."}


def test_journal_stops_command_after_crash_without_active_run():
    with pytest.raises(UserError, match=r"The command stopped\. Killed\."):
        RunJournal(is_active={0: False}).record_crash(CRASH)
