import pytest

import linbayes as lb
from tests.support import table


def test_a_bad_cost_of_an_option_is_blamed_on_the_goal():
    model = lb.fit("y ~ a", table(), "ols")
    with pytest.raises(lb.InputError, match=r'^The goal has the cost "price \+"'):
        model.best({"a": [1, 2], "price": [3, 4]}, cost="price +")
