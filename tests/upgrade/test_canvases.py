"""In 0.2.0 each call carried the rest of its canvas, and no canvas had a row."""

from tests.upgrade.release import only_from


@only_from("0.2.0")
def test_canvases_that_0_2_0_left_under_way_finish(old, new):
    left = dict(old.call("canvases:leave"))
    assert [*left.values()] == ["PENDING", "PENDING"]

    new.migrate()
    assert new.call("canvases:finish", [*left]) == [32, 17]
