from tasks_app.core.halving import Halving


def test_faulty_items_are_singled_out_and_the_rest_stay_in_order():
    done, faulty, parts = [], [], Halving([*range(11)])
    for part in parts:
        if not {3, 4, 10} & {*part}:
            done += part
        elif not parts.split(part):
            faulty += part

    assert (done, faulty) == ([0, 1, 2, 5, 6, 7, 8, 9], [3, 4, 10])


def test_no_items_make_no_part():
    assert [*Halving([])] == []
