import pytest
import tensorflow as tf

from acktr import kfac


def traced(function):
    tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([2, 2]), tf.TensorSpec([2, 2]))


def test_members_are_what_the_outputs_depend_on():
    @traced
    def _(a, b):
        total, product = a + b, a * b
        subgraph = kfac.SubGraph([total])
        assert all(map(subgraph.is_member, [a, b, total, total.op]))
        assert not subgraph.is_member(product)
        assert [t.name for t in subgraph.filter_list([total, product, a])] == [total.name, a.name]


def test_a_repeated_operand_is_harmless():
    @traced
    def _(a, b):
        subgraph = kfac.SubGraph([a + a])
        assert subgraph.is_member(a)
        assert not subgraph.is_member(b)


def test_values_pass_stop_gradient_but_not_control_edges():
    @traced
    def _(a, b):
        with tf.control_dependencies([b]):
            output = 2 * tf.stop_gradient(a)
        assert kfac.SubGraph([output]).is_member(a)
        assert not kfac.SubGraph([output]).is_member(b)
        assert not kfac.SubGraph([output], differentiable=True).is_member(a)


def test_variable_uses():
    v = tf.Variable(tf.eye(2))

    @traced
    def _(a, b):
        first, second, relayed = a @ v, b @ v, tf.identity(v)
        assert kfac.SubGraph([first, second]).variable_uses(v) == 2
        assert kfac.SubGraph([first]).variable_uses(v) == 1
        assert kfac.SubGraph([a @ relayed, b @ relayed]).variable_uses(v) == 2
        assert kfac.SubGraph([v + v]).variable_uses(v) == 1
        assert kfac.SubGraph([a + b]).variable_uses(v) == 0
        with pytest.raises(ValueError, match=r"Expected a tf\.Variable"):
            kfac.SubGraph([first]).variable_uses(a)


def test_a_long_chain_needs_no_recursion():
    @traced
    def _(a, b):
        output = a
        for _ in range(1200):
            output = tf.identity(output)
        assert kfac.SubGraph([output]).is_member(a)


def test_eager_tensors_are_refused():
    with pytest.raises(ValueError, match=r"inside a tf\.function"):
        kfac.SubGraph([tf.ones(2)])
