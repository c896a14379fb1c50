"""Every argument of a method can be read, shows in its `repr`, and cannot be set."""

import inspect

import pytest
import torch

import robgrad_fast as rf
from tests.released.record import ARGUMENTS

every_method = pytest.mark.parametrize("name", ARGUMENTS)


def build(name):
    return getattr(rf, name.partition("-")[0])(**ARGUMENTS[name])


def arguments_of(method):
    return list(inspect.signature(type(method)).parameters)


@every_method
def test_the_arguments_read_back_and_show(name):
    method = build(name)
    for key, value in ARGUMENTS[name].items():
        assert getattr(method, key) == value
    for key in arguments_of(method):
        assert f"{key}={getattr(method, key)!r}" in repr(method)


@every_method
def test_setting_one_raises(name):
    for key in arguments_of(method := build(name)):
        if (name, key) == ("COSMOS", "preference"):  # this one takes effect
            continue
        with pytest.raises(AttributeError, match=f"{key} cannot be set"):
            setattr(method, key, getattr(method, key))


def test_changing_a_list_that_was_read_changes_nothing():
    method = rf.Constant([1.0, 2.0])
    method.weights[0] = 5.0
    assert method(None, [1.0, 1.0]).tolist() == [1.0, 2.0]


def test_a_subclass_may_have_an_attribute_of_the_same_name():
    class Remembering(rf.RobGrad):
        def __init__(self, alpha):
            self.alpha = alpha
            super().__init__(alpha=2 * alpha)

    assert Remembering(0.5).alpha == 0.5


def test_a_balancer_shows_its_method():
    balancer = rf.Balancer([torch.ones(1, requires_grad=True)], method := rf.MGDA())
    assert balancer.method is method
    with pytest.raises(AttributeError):
        balancer.method = rf.UW()


def test_setting_one_of_a_subclass_raises():
    with pytest.raises(AttributeError, match="alpha cannot be set"):
        type("Mine", (rf.RobGrad,), {})().alpha = 100.0
