"""In 0.2.0 each call carried the rest of its canvas, and no canvas had a row."""

from tests.upgrade.release import install

WITH_CANVASES = "7e676dd"


def test_canvases_that_0_2_0_left_under_way_finish(version, new, tmp_path):
    old = version("second", install(tmp_path, WITH_CANVASES))
    old.migrate()
    left = dict(old.call("canvases:leave"))
    assert [*left.values()] == ["PENDING", "PENDING"]

    new.migrate()
    assert new.call("canvases:finish", [*left]) == [32, 17]
