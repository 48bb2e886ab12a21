"""The order in which a worker's processes serve its queues."""

import pytest

from tasks_app.engine.claiming.claim import Claim, Remainder
from tasks_app.engine.rings import wakeups
from tasks_app.worker.agenda import Agenda
from tasks_app.worker.board import Board

pytestmark = pytest.mark.once


@pytest.fixture
def board():
    board = Board("test", 2)
    board.join(), board.join()
    return board


@pytest.fixture
def rung(monkeypatch):
    monkeypatch.setattr(wakeups, "broadcast", (queues := []).extend)
    return queues


def serve(agenda, rest, tasks=("task",)):
    if (queue := agenda.choose(for_main_thread=False)) is not None:
        agenda.note(queue, Claim(1, list(tasks), remainder=rest))
    return queue


def test_backlogs_take_turns_and_a_queue_that_has_just_got_work_goes_first(board, rung):
    agenda = Agenda(board)
    board.ready_queues.add(["a", "b"])
    assert [serve(agenda, Remainder.MORE) for _ in range(4)] == ["a", "b", "a", "b"]

    board.ready_queues.add(["b", "with space\n"])

    assert [serve(agenda, Remainder.NOTHING) for _ in range(4)] == ["with space\n", "a", "b", None]


def test_a_process_rings_for_its_own_work_only_if_it_does_not_take_all_of_it(board, rung):
    agenda = Agenda(board)
    agenda.add_own("next step")
    assert serve(agenda, Remainder.NOTHING) == "next step"
    assert not rung

    agenda.add_own("fan-out")
    serve(agenda, Remainder.MORE)
    agenda.add_own("left")
    agenda.leave_to_others()

    assert rung == ["fan-out", "left"]
    assert [*board.ready_queues.take_all()] == ["fan-out", "left"]


def test_a_queue_is_offered_to_each_process_once_if_none_has_room(board, rung):
    first, second = Agenda(board), Agenda(board)
    board.ready_queues.add(["full"])

    assert [serve(each, Remainder.NEEDS_RUNNER, tasks=()) for each in (first, second)] == ["full", "full"]
    assert not board.ready_queues.take_all()

    first.note_free_runners()
    assert serve(first, Remainder.NOTHING) == "full"
