"""The strict registration calls. A bias that stands alone is a broadcast variable, and so gets a shift block."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from common.probing import random_variable, solved

W, B0, B1 = random_variable(3, 3, name="w"), random_variable(3, name="b0"), random_variable(3, name="b1")
U, V, K = random_variable(3, 3, name="u"), random_variable(3, 3, name="v"), random_variable(1, 1, 3, 3, name="k")


def traced(function):
    """Run function(layers, x, y) on two [4, 3] tensors of a graph, and return what it returns."""
    results = []
    spec = tf.TensorSpec([4, 3], tf.float64)
    run = lambda x, y: results.append(function(kfac.LayerCollection(), x, y))
    tf.function(run, autograph=False).get_concrete_function(spec, spec)
    return results[0]


def described(layers):
    return [(",".join(v.name[:-2] for v in x.variables), x.kind, x.approximation, x.num_uses) for x in layers]


def found(model, variables, links=(), batch_size=4):
    def run(layers, x, y):
        layers.register_loss(kfac.Normal(model(x, y)))
        for group, approximation in links:
            layers.define_linked_parameters(group, approximation)
        return described(kfac.register_layers(layers, variables, batch_size))

    return traced(run)


def tied(x, y):
    return (x @ W + B0) * (y @ W + B1)


def test_one_affine_layer():
    assert found(lambda x, y: tf.tanh(x @ W + B0 + 1.0), [W, B0]) == [("w,b0", "dense", "kron", 1)]


def test_with_no_loss_the_whole_graph_is_one_tower():
    def run(layers, x, y):
        tf.tanh(B0 + x @ W)
        return described(kfac.register_layers(layers, [W, B0]))

    assert traced(run) == [("w,b0", "dense", "kron", 1)]


def test_order_does_not_depend_on_the_records_order():
    def run(layers, x, y):
        layers.register_loss(kfac.Normal((x @ W + B0) @ U @ U + y @ V))
        records = kfac.find_records(layers, [W, B0, U, V], 4)
        forward, backward = (kfac.register_records(kfac.LayerCollection(), r) for r in (records, records[::-1]))
        assert [[use.outputs.name for use in x.towers[0]] for x in forward] == [
            [use.outputs.name for use in x.towers[0]] for x in backward
        ]
        return described(forward), described(backward)

    forward, backward = traced(run)
    assert forward == backward
    assert [names for names, *_ in forward] == ["w,b0", "u", "v"]


def test_two_towers_are_one_block_and_step_like_the_joined_batch():
    def towers(layers, x):
        for index, half in enumerate(tf.split(x, 2)):
            layers.register_loss(kfac.Categorical(half @ W + B0), "classes", reuse=index > 0)
        (layer,) = kfac.register_layers(layers, [W, B0], 3)
        assert (layer.kind, layer.num_towers, layer.num_uses) == ("dense", 2, 1)

    x = np.random.default_rng(0).normal(size=(6, 3))
    joined = solved(lambda _, x: kfac.Categorical(x @ W + B0), [W, B0], x)[1]
    np.testing.assert_allclose(solved(towers, [W, B0], x)[1], joined)


def test_five_towers_with_two_losses_equal_registration_by_hand():
    def model(by_hand):
        def predict(layers, x):
            for index, part in enumerate(tf.split(x, 5)):
                hidden = part @ W + B0
                features = tf.tanh(hidden)
                outputs = features @ U
                layers.register_loss(kfac.Categorical(outputs), "classes", reuse=index > 0)
                layers.register_loss(kfac.Normal(hidden), "values", reuse=index > 0)
                if by_hand:
                    layers.register_fully_connected((W, B0), part, hidden, reuse=index > 0)
                    layers.register_fully_connected(U, features, outputs, reuse=index > 0)

        return predict

    x = np.random.default_rng(0).normal(size=(10, 3))
    np.testing.assert_allclose(*(solved(model(by_hand), [W, B0, U], x, strict=True)[1] for by_hand in (True, False)))


def test_only_new_layers_are_returned():
    def run(layers, x, y):
        layers.register_loss(kfac.Normal((x @ W + B0) @ U))
        layers.register_generic(W, 4)
        return described(kfac.register_layers(layers, [W, B0, U], 4)), len(layers.layers)

    assert traced(run) == ([("b0", "scale_shift", "diagonal", 1), ("u", "dense", "kron", 1)], 3)


def test_linking_a_kernel_parts_it_from_its_bias():
    expected = [("w", "dense", "kron_in_diag", 1), ("b0", "scale_shift", "full", 1)]
    assert found(lambda x, y: x @ W + B0, [W, B0], [(W, "kron_in_diag"), (B0, "full")]) == expected


def test_a_linked_pair_keeps_its_approximation():
    assert found(lambda x, y: x @ W + B0, [W, B0], [((W, B0), "diagonal")]) == [("w,b0", "dense", "diagonal", 1)]


def test_records_within_larger_ones_are_dropped():
    def run(layers, x, y):
        layers.register_loss(kfac.Normal(x @ W + B0))
        return [len(record.variables) for record in kfac.find_records(layers, [W, B0])]

    assert traced(run) == [2]


def test_an_unrolled_rnn_has_its_uses_in_time_order():
    def run(layers, x, y):
        state, products = y, []
        for _ in range(28):
            products.append(state @ U)
            state = tf.tanh(x @ W + B0 + products[-1])
            layers.register_loss(kfac.Categorical(state @ V + B1))
        added = kfac.register_layers(layers, [W, B0, U, V, B1], 4)
        assert [use.outputs.name for use in added[1].towers[0]] == [product.name for product in products]
        return described(added)

    assert traced(run) == [(names, "repeated_dense", "kron_indep", 28) for names in ("w,b0", "u", "v,b1")]


def test_linking_unrelated_biases_names_the_group():
    with pytest.raises(ValueError, match=r"linked group \(b0, b1\)"):
        found(lambda x, y: (x @ W + B0) @ U + B1, [W, B0, U, B1], [((B0, B1), None)])


@pytest.mark.parametrize(
    ("links", "last"), [([(W, None), (B0, "diagonal"), (B1, "full")], "full"), ([(W, None)], "diagonal")]
)
def test_tied_kernel_linked_alone(links, last):
    assert found(tied, [W, B0, B1], links) == [
        ("w", "repeated_dense", "kron_indep", 2),
        ("b0", "scale_shift", "diagonal", 1),
        ("b1", "scale_shift", last, 1),
    ]


def test_tied_kernel_linked_with_one_bias_loses_a_use_which_finalising_notices():
    def run(layers, x, y):
        layers.register_loss(kfac.Normal(tied(x, y)))
        layers.define_linked_parameters((W, B1))
        added = described(kfac.register_layers(layers, [W, B0, B1], 4))
        with pytest.raises(ValueError, match="w has 1 registered uses but the graph has 2"):
            layers.finalize([W, B0, B1])
        return added

    assert traced(run) == [("w,b1", "dense", "kron", 1), ("b0", "scale_shift", "diagonal", 1)]


@pytest.mark.parametrize(("links", "other"), [([], r"\(w, b1\)"), ([(B1, None)], r"\(w\)")])
def test_tied_kernel_is_ambiguous(links, other):
    with pytest.raises(kfac.AmbiguousRegistrationError, match=other) as raised:
        found(tied, [W, B0, B1], links)
    assert "(w, b0)" in str(raised.value)
    assert "define_linked_parameters" in str(raised.value)
    assert not isinstance(raised.value, ValueError)


@pytest.mark.parametrize(("batch_size", "uses"), [(4, 2), (2, 4), (None, 2)])
def test_one_layer_on_two_inputs(batch_size, uses):
    model = lambda x, y: (x @ W + B0) * (y @ W + B0)
    assert found(model, [W, B0], batch_size=batch_size) == [("w,b0", "repeated_dense", "kron_indep", uses)]


def test_time_folded_into_the_batch():
    assert found(lambda x, y: tf.concat([x, y, x], 0) @ W, [W]) == [("w", "repeated_dense", "kron_indep", 3)]


def test_a_bias_on_only_one_use():
    expected = [("w", "repeated_dense", "kron_indep", 2), ("b0", "scale_shift", "diagonal", 1)]
    assert found(lambda x, y: (x @ W + B0) * (y @ W), [W, B0], [(W, None)]) == expected


def test_keras_variables_match_too():
    layer = keras.layers.Dense(2, dtype="float64")
    layer.build((None, 3))

    def run(layers, x, y):
        layers.register_loss(kfac.Normal(layer(x)))
        return kfac.register_layers(layers, layer.weights)

    (added,) = traced(run)
    assert (added.kind, len(added.variables)) == ("dense", 2)


def test_a_leftover_is_generic_with_a_warning():
    with pytest.warns(UserWarning, match="b1 gets a generic block, because no registered distribution depends"):
        assert found(lambda x, y: x @ W, [W, B1])[1] == ("b1", "generic", "diagonal", 1)


@pytest.mark.parametrize(
    ("model", "variables", "batch_size", "error", "message"),
    [
        (
            lambda x, y: x @ W + tf.reshape(x[:, :1, None] + W, [4, 9])[:, :3],
            [W],
            4,
            ValueError,
            r"\(w\) is used as both",
        ),
        (lambda x, y: x @ W, [W, tf.ones(2)], 4, ValueError, r"Expected a tf\.Variable"),
        (lambda x, y: x @ W + B0, [B0], 4, ValueError, "b0 is listed but w"),
        (lambda x, y: x * B1 + B0, [B0], 4, ValueError, "b0 is listed but b1"),
        (lambda x, y: x[:, None, None] @ W, [W], 4, ValueError, "w is used by a matmul on an input of rank 4"),
        (lambda x, y: tf.gather(W, tf.zeros([4, 2, 2], tf.int32)), [W], 4, ValueError, "w .* ids of rank 3"),
        (lambda x, y: tf.matmul(tf.transpose(x), W, transpose_a=True), [W], 4, ValueError, "w .* transpose flag"),
        (lambda x, y: tf.einsum("na,ab->bn", x, W), [W], 4, ValueError, "w is used by the einsum"),
        (lambda x, y: x @ W, [W], 8, ValueError, r"\(w\) acts on 4 rows.*one replica"),
        (lambda x, y: x @ W, [W], 3, ValueError, r"\(w\) acts on 4 rows, which is no multiple"),
        (lambda x, y: x * tf.cumsum(B0), [B0], None, kfac.AmbiguousRegistrationError, "b0 needs a generic.*batch_size"),
    ],
)
def test_search_errors(model, variables, batch_size, error, message):
    with pytest.raises(error, match=message):
        found(model, variables, batch_size=batch_size)


def loss(layers, x, name="loss", **options):
    layers.register_loss(kfac.Normal(x @ W, weight=options.pop("weight", 1.0)), name, **options)


def dense(layers, x, params=W, **options):
    layers.register_fully_connected(params, x, x @ W, **options)


def finalized(layers, x):
    outputs = x @ W
    layers.register_loss(kfac.Normal(outputs))
    layers.register_fully_connected(W, x, outputs)
    layers.finalize([W])


def images(x):
    return x[:, None, None]


@pytest.mark.parametrize(
    ("steps", "error", "message"),
    [
        (lambda c, x: loss(c, x, reuse=True), KeyError, "No loss is named"),
        (lambda c, x: (loss(c, x), loss(c, x)), KeyError, "already named"),
        (lambda c, x: (loss(c, x), loss(c, x, reuse=True, weight=2.0)), ValueError, "has the weight 1"),
        (
            lambda c, x: (loss(c, x), loss(c, x, reuse=True), loss(c, x, "b"), kfac.register_layers(c, [W])),
            ValueError,
            "unequal numbers of towers",
        ),
        (
            lambda c, x: (dense(c, x, (W, B0)), c.define_linked_parameters(W)),
            ValueError,
            r"Cannot link \(w\): it overlaps",
        ),
        (lambda c, x: (c.define_linked_parameters(W), c.define_linked_parameters(W)), ValueError, "linked already"),
        (lambda c, x: dense(c, x, approx="krno"), ValueError, r"dense layer \(w\).*Did you mean 'kron'"),
        (lambda c, x: c.set_default_approximation("embedding", "kron"), ValueError, "must be one of kron_in_diag"),
        (lambda c, x: (dense(c, x), dense(c, x)), ValueError, r"\(w\) is registered already"),
        (lambda c, x: dense(c, x, reuse=True), ValueError, r"\(w\) is not registered yet"),
        (lambda c, x: (dense(c, x), c.register_generic(W, 4, reuse=True)), ValueError, "Cannot reuse"),
        (lambda c, x: (dense(c, x), dense(c, x, (W, B0))), ValueError, r"\(w, b0\) overlaps"),
        (lambda c, x: (finalized(c, x), c.register_generic(B0, 4)), ValueError, "is finalised"),
        (lambda c, x: (finalized(c, x), c.finalize([W])), ValueError, "is finalised"),
        (lambda c, x: (dense(c, x), c.finalize([W])), ValueError, "No loss is registered"),
        (
            lambda c, x: (loss(c, x), c.register_generic(B0, 4), c.finalize([W])),
            ValueError,
            "w has no block.*\n.*b0 has a block but",
        ),
        (
            lambda c, x: (loss(c, x), dense(c, x), c.finalize([W])),
            ValueError,
            r"No loss depends on the registered output of \(w\)",
        ),
        (
            lambda c, x: c.register_conv2d(K, 1, "SAME", x, x, data_format="NCHW"),
            ValueError,
            "k must be .* channels-last",
        ),
        (lambda c, x: c.register_conv2d_multi(K, 1, "SAME", images(x)[None], x, 1), ValueError, "has a time axis"),
        (lambda c, x: c.register_fully_connected_multi(W, x, x), ValueError, r"uses of \(w\) is unknown"),
        (lambda c, x: c.register_fully_connected_multi(W, [x, x], [x, x], 3), ValueError, "disagree"),
        (lambda c, x: c.register_fully_connected_multi(W, [x, x], [x]), ValueError, "disagree"),
        (
            lambda c, x: c.register_fully_connected_multi(W, [x, x[:, :2]], [x, x]),
            ValueError,
            "differ in dtype or width",
        ),
        (lambda c, x: c.register_scale_and_shift(W, x, x), ValueError, "w has shape .* does not broadcast"),
        (lambda c, x: c.register_generic((B0, B1), 4), ValueError, "takes one variable"),
    ],
)
def test_registration_errors(steps, error, message):
    with pytest.raises(error, match=message):
        traced(lambda layers, x, y: steps(layers, x))


def test_a_registered_batch_size_must_be_the_real_one():
    def predict(layers, x):
        layers.register_generic(W, 8)
        return x @ W

    with pytest.raises(ValueError, match="not registered on this batch of 4"):
        solved(predict, [W], np.ones((4, 3)))


@pytest.mark.parametrize("layout", ["list", "stacked", "folded"])
def test_every_kind_by_hand_equals_the_search(layout):
    shared = random_variable(1, 2, 3, 3, name="shared")

    def model(by_hand):
        def predict(layers, x):
            convolved = tf.nn.conv2d(x, K, 2, "SAME")
            scaled = convolved * B0 + B1
            twice = [tf.tanh(scaled), tf.sin(scaled)]
            outputs = [tf.nn.conv2d(image, shared, 1, "VALID") for image in twice]
            steps = [tf.reduce_mean(image, [1, 2]) for image in outputs]
            inputs = {"list": steps, "stacked": tf.stack(steps), "folded": tf.concat(steps, 0)}[layout]
            results = [step @ W for step in steps] if layout == "list" else inputs @ W
            if by_hand:
                layers.register_conv2d(K, [1, 2, 2, 1], "SAME", x, convolved)
                layers.register_scale_and_shift((B0, B1), convolved, scaled)
                layers.register_conv2d_multi(shared, 1, "VALID", twice, outputs)
                layers.register_fully_connected_multi(W, inputs, results, num_uses=2)
            first, second = results if layout == "list" else tf.unstack(tf.reshape(results, [2, 5, 3]))
            return first * second

        return predict

    x, variables = np.random.default_rng(0).normal(size=(5, 4, 4, 3)), [K, B0, B1, shared, W]
    settings = {"approximations": {"repeated_dense": "kron_series_2", "scale_shift": "full"}, "strict": True}
    np.testing.assert_allclose(*(solved(model(by_hand), variables, x, **settings)[1] for by_hand in (True, False)))
