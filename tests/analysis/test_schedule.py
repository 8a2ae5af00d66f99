import pytest

from icot_perf.analysis.schedule import round_examples, round_order


@pytest.mark.parametrize("examples", [0, 1, 3, 10, 11, 19, 1319])
@pytest.mark.parametrize("rounds", [1, 4, 10])
def test_rounds_take_each_example_once_in_even_shares(examples, rounds):
    shares = round_examples(examples, rounds)
    assert [example for share in shares for example in share] == list(range(examples))
    assert len(shares) == min(examples, rounds)
    assert all(abs(len(share) - examples / len(shares)) < 1 for share in shares)


def test_two_rows_alternate():
    assert [round_order(2, index) for index in range(4)] == [[0, 1], [1, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize("rows", range(1, 8))
def test_the_order_is_balanced(rows):
    orders = [round_order(rows, index) for index in range(2 * rows)]
    for record in range(rows):
        places = [order.index(record) for order in orders]
        assert sorted(places) == sorted(2 * list(range(rows)))
        assert {sum(places[index : index + 2]) for index in range(0, len(places), 2)} == {rows - 1}
