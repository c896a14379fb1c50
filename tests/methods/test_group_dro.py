import pytest
import torch

import robgrad_fast as rf
from tests.methods.catalogue import assert_near, tensor


def test_it_follows_the_papers_multiplicative_update():
    sizes = torch.tensor([4, 100, 2500])
    method, shares = rf.GroupDRO(lr=0.3, adjustment=2.0, group_sizes=sizes), tensor([1, 1, 1])
    for _ in range(20):
        losses = torch.randn(3).double()
        shares = shares * (0.3 * (losses + tensor([1, 0.2, 0.04]))).exp()
        assert_near(method(None, losses), shares / shares.sum())


def test_an_absent_task_keeps_its_share():
    method = rf.GroupDRO(lr=1.0)
    before = method(None, [1.0, 2.0, 3.0])
    method(None, [9.0, 0.0, 5.0], present=[True, False, True])
    assert_near(method(None, [0.0, 0.0, 0.0])[1], before[1])


def test_a_share_that_has_underflowed_comes_back():
    method = rf.GroupDRO()
    assert method(None, [1e6, 0.0]).tolist() == [1, 0]
    assert_near(method(None, [0.0, 1e6]), [0.5, 0.5])


def test_an_adjustment_needs_the_sizes():
    with pytest.raises(ValueError, match="adjustment needs group_sizes"):
        rf.GroupDRO(adjustment=1.0)
