import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from acktr.curvature import rules
from common.classifier import BATCHES, CASE, classifier, run
from common.dense import flat, softmax_fisher
from common.probing import PLAIN, blocks_of, normal, random_variable, solved
from common.reference_models import IMMEDIATE, batches, build_model, build_objective, build_optimizer, load_case

MOMENTUM_TYPES = {
    "regular": {"learning_rate": 0.1},
    "adam": {"learning_rate": 0.1},
    "qmodel": {},
    "qmodel_fixedmu": {},
}


def test_the_defaults_train_an_ordinary_network():
    _, optimizer = classifier(learning_rate=0.1)
    losses = [optimizer.step(*BATCHES[0]).loss for _ in range(60)]
    assert losses[-1] < 0.05 * losses[0]


def test_stats_show_the_covariances_with_a_homogeneous_coordinate():
    model, optimizer = classifier(learning_rate=0.1, stats_decay=0.5)
    run(optimizer, 0, 2)
    kernel, bias = (optimizer.get_stats()[variable.path] for variable in model.weights[:2])
    first, second = (np.c_[x, np.ones(8)].T @ np.c_[x, np.ones(8)] / 8 for x, _ in BATCHES[:2])
    np.testing.assert_allclose(kernel.fprop[0], (0.5 * first + second) / 1.5)
    assert (kernel.op_type, kernel.bias, bias.weights) == ("MatMul", model.weights[1].path, model.weights[0].path)


def test_two_heads_share_their_input_factor():
    policy, value = random_variable(3, 2, name="policy"), random_variable(3, 1, name="value")
    predict = lambda _, x: [kfac.Categorical(x @ policy), kfac.Normal(x @ value, weight=4)]
    stats = solved(predict, [policy, value], normal(5, 3))[2].get_stats()
    assert stats["policy"].fprop[0] is stats["value"].fprop[0]
    np.testing.assert_allclose(stats["value"].bprop, [[4]])


@pytest.mark.parametrize("name", ["conv", "scale_shift_conv", "rnn_kron_series_2"])
def test_masked_examples_add_nothing(name):
    case = load_case(name)
    (x, y), keep = batches(case)[0], np.arange(len(batches(case)[0][0])) % 2 == 0
    masked, subset = build_optimizer(case)[1], build_optimizer(case)[1]
    masked.step(x, y, mask=keep)
    subset.step(x[keep], y[keep])
    for ours, theirs in zip(masked.get_stats().values(), subset.get_stats().values(), strict=True):
        np.testing.assert_allclose(flat([*ours.fprop, ours.bprop]), flat([*theirs.fprop, theirs.bprop]), atol=1e-12)


def test_a_mask_over_time_steps():
    kernel, x, mask = random_variable(3, 2), normal(2, 3, 3), np.array([[1, 1, 0], [1, 0, 0]])
    (stats,) = solved(lambda _, x: x @ kernel, [kernel], x, mask=mask)[2].get_stats().values()
    np.testing.assert_allclose(stats.fprop[0], x[mask > 0].T @ x[mask > 0] / 3)
    np.testing.assert_allclose(stats.bprop, np.eye(2) * 3 / 2)


def test_a_subsample_gives_the_statistics_and_the_whole_batch_the_gradient():
    kernel, x = random_variable(8, 1), np.eye(8)
    objective = lambda x: (tf.reduce_mean(x @ kernel), kfac.Normal(x @ kernel), x @ kernel)
    before = kernel.numpy()
    optimizer = kfac.KfacOptimizer(objective, [kernel], learning_rate=1.0, cold_max_norm=None, stats_examples=2)
    report = optimizer.step(x)
    assert sorted(np.diag(next(iter(optimizer.get_stats().values())).fprop[0])) == [0] * 6 + [0.5] * 2
    np.testing.assert_allclose(before - kernel.numpy(), 1 / 8)
    np.testing.assert_allclose(report.aux, before)


def test_a_convolution_may_take_its_input_factor_from_a_few_random_examples():
    kernel, x = random_variable(1, 1, 6, 1), np.tile(np.eye(6)[:, None, None], (1, 2, 2, 1))
    predict = lambda _, x: tf.nn.conv2d(x, kernel, 1, "SAME")
    optimizer, seen = solved(predict, [kernel], x, conv_stats_examples=2, stats_decay=0.0)[2], np.zeros(6)
    for _ in range(20):
        optimizer.step(x)
        shares = np.diag(next(iter(optimizer.get_stats().values())).fprop[0])
        assert sorted(shares) == [0] * 4 + [0.5] * 2
        seen += shares
    assert seen.all()


@pytest.mark.parametrize(("name", "pieces"), [("conv", 4), ("mlp_qmodel", 4), ("adaptive_damping", 3)])
def test_micro_batches_take_the_same_step(name, pieces):
    case = load_case(name)
    (whole, one), (pieced, several) = build_optimizer(case), build_optimizer(case, micro_batches=pieces)
    for step in range(2):
        x, y = normal(640, *case["input_shape"]) + step, np.arange(640) % 3
        assert several.step(x, y).rho == pytest.approx(one.step(x, y).rho, nan_ok=True)
    np.testing.assert_allclose(flat(pieced.get_weights()), flat(whole.get_weights()), atol=1e-10)


def test_batches_of_another_size_share_the_state():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.LayerNormalization()])
    objective = lambda x: (tf.reduce_mean(model(x) ** 2), kfac.Normal(model(x)))
    optimizer = kfac.KfacOptimizer(
        objective, model.trainable_variables, learning_rate=0.1, stats_decay=1.0, **IMMEDIATE
    )
    parts = [normal(size, 3).astype(np.float32) for size in (4, 1, 3)]
    assert not any(optimizer.step(x).skipped for x in parts)
    expected = np.mean([x.T @ x / len(x) for x in parts], 0)
    np.testing.assert_allclose(next(iter(optimizer.get_stats().values())).fprop[0][:3, :3], expected, rtol=1e-4)


def test_cold_steps_are_clipped_sgd_with_a_velocity_of_their_own():
    v, g = tf.Variable(np.zeros(2)), np.array([3.0, 4.0])
    objective = lambda x: (tf.reduce_sum(v * g), kfac.Normal(x + v))
    settings = {
        **PLAIN,
        "momentum": 0.5,
        "cold_steps": 2,
        "cold_learning_rate": 0.1,
        "cold_max_norm": 1.0,
        "damping": 1.0,
    }
    optimizer = kfac.KfacOptimizer(objective, [v], **settings)
    for expected in (0.1 * g / 5, 0.15 * g / 5, g / 2):
        before = v.numpy()
        optimizer.step(np.zeros((3, 2)))
        np.testing.assert_allclose(before - v.numpy(), expected)


def test_schedules_and_weight_decay():
    v = tf.Variable(np.ones(1))
    objective = lambda x: (tf.reduce_sum(v), kfac.Normal(x + v))
    rate = keras.optimizers.schedules.PolynomialDecay(1.0, 2, 0.0)
    optimizer = kfac.KfacOptimizer(
        objective, [v], **{**PLAIN, "learning_rate": rate, "damping": lambda n: 1.0 + n, "weight_decay": 0.1}
    )
    optimizer.step(np.zeros((3, 1)))
    assert v.numpy() == pytest.approx(1 - 1 / 2 - 0.1)
    optimizer.step(np.zeros((3, 1)))
    assert v.numpy() == pytest.approx(0.4 - 0.5 * (1 / 3 + 0.04))


@pytest.mark.parametrize("size", [256, 4096])
def test_the_measured_kl_is_half_the_norm_constraint(size):
    kernel, x = tf.Variable(0.3 * normal(5, 4)), normal(size, 5)
    actions, advantages = np.arange(size) % 4, x[:, 0] * (np.arange(size) % 4 == 0) * 10

    def objective(x, actions, advantages):
        logits = x @ kernel
        return tf.reduce_mean(
            advantages * tf.nn.sparse_softmax_cross_entropy_with_logits(actions, logits)
        ), kfac.Categorical(logits)

    old = tf.nn.log_softmax(x @ kernel)
    optimizer = kfac.KfacOptimizer(
        objective, [kernel], learning_rate=1.0, norm_constraint=0.002, damping=1e-3, **IMMEDIATE
    )
    report = optimizer.step(x, actions, advantages)
    measured = np.mean(np.sum(np.exp(old) * (old - tf.nn.log_softmax(x @ kernel)), 1))
    assert report.clip < 1
    assert report.kl == pytest.approx(0.001)
    assert 0.0005 < measured < 0.002


@pytest.mark.parametrize("position", [0, 2, 3])
def test_an_infinite_gradient_changes_nothing(position):
    model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(), keras.layers.Dense(2)])

    def objective(x, scale):
        outputs = model(x, training=True)
        return scale * tf.reduce_mean(outputs**2), kfac.Normal(outputs)

    x = normal(5, 3).astype(np.float32)
    optimizer = kfac.KfacOptimizer(
        objective, model.trainable_variables, learning_rate=0.1, cold_steps=1, stats_period=2
    )
    for _ in range(position):
        optimizer.step(x, 1.0)
    weights, state = model.get_weights(), optimizer.get_state()
    assert optimizer.step(x, np.inf).skipped
    assert (optimizer.skipped_steps, optimizer.steps) == (1, position)
    np.testing.assert_array_equal(flat(model.get_weights()), flat(weights))
    np.testing.assert_equal(optimizer.get_state(), {**state, "counters/skipped": 1})
    assert not optimizer.step(x, 1.0).skipped


@pytest.mark.parametrize("damping_mode", ["exact", "factored"])
@pytest.mark.parametrize("momentum_type", MOMENTUM_TYPES)
def test_tiny_damping_and_zero_gradients_give_finite_steps(momentum_type, damping_mode):
    kernel, x = tf.Variable(tf.ones((3, 2))), np.ones((4, 3), np.float32)
    objective = lambda x, scale: (scale * tf.reduce_mean((x @ kernel) ** 2), kfac.Normal(x @ kernel))
    settings = {"momentum_type": momentum_type, "damping_mode": damping_mode, **MOMENTUM_TYPES[momentum_type]}
    optimizer = kfac.KfacOptimizer(objective, [kernel], damping=1e-20, **settings, **IMMEDIATE)
    reports = [optimizer.step(x, scale) for scale in (0.0, 1.0, 1.0, 0.0, 1.0)]
    assert not any(report.skipped for report in reports)
    assert np.isfinite(kernel.numpy()).all()
    assert reports[2].loss < reports[1].loss


def test_qmodel_with_one_parameter_reaches_the_minimum():
    v = tf.Variable(np.zeros((1, 1)))
    objective = lambda x, y: (tf.reduce_mean((x @ v - y) ** 2) / 2, kfac.Normal(x @ v))
    optimizer = kfac.KfacOptimizer(objective, [v], momentum_type="qmodel", damping=1e-9, **IMMEDIATE)
    for slope in (2.0, -3.0):  # at the second step the natural gradient is parallel to the first
        report = optimizer.step(np.array([[2.0]]), np.array([[2 * slope]]))
        assert v.numpy().item() == pytest.approx(slope)
        assert report.predicted_change == pytest.approx(-report.loss)


def test_qmodel_keeps_the_cross_term_when_the_last_step_has_no_slope():
    matrix = np.array([[2.0, 1.0], [1.0, 3.0]])
    np.testing.assert_allclose(
        matrix @ rules.solve_quadratic(matrix, np.array([1.0, 0.0]), None, 1e-12), [-1, 0], atol=1e-12
    )


@pytest.mark.parametrize("momentum_type", MOMENTUM_TYPES)
def test_predicted_change_is_that_of_the_quadratic_model(momentum_type):
    kernel, x, y = random_variable(3, 4), normal(1, 3), np.array([1])

    def objective(x, y):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, x @ kernel)), kfac.Categorical(
            x @ kernel
        )

    settings = {
        **IMMEDIATE,
        **MOMENTUM_TYPES[momentum_type],
        "estimation_mode": "exact",
        "stats_decay": 0.0,
        "damping": 0.3,
    }
    adaptation = kfac.DampingAdaptation(interval=2)
    optimizer = kfac.KfacOptimizer(
        objective, [kernel], momentum_type=momentum_type, adapt_damping=adaptation, **settings
    )
    optimizer.step(x, y)
    fisher, before = softmax_fisher(lambda: x @ kernel, [kernel]), kernel.numpy()
    gradient = np.outer(x, tf.nn.softmax(x @ kernel) - np.eye(4)[1]).ravel()
    report = optimizer.step(x, y)
    step = (kernel.numpy() - before).ravel()
    damped = 0.3 * step @ step / 2 if momentum_type == "adam" else 0
    assert report.predicted_change == pytest.approx(gradient @ step + step @ fisher @ step / 2 + damped, rel=1e-6)
    assert report.rho == pytest.approx((objective(x, y)[0] - report.loss) / report.predicted_change)


@pytest.mark.parametrize(
    ("change", "predicted", "expected"),
    [(-1, -1, 0.5), (-0.5, -1, 1), (-0.1, -1, 2), (1, -1, 2), (1, 1, 2), (-1, 1, 0.5), (np.nan, -1, 2), (0, 0, 1)],
)
def test_damping_rises_whenever_the_loss_rose_or_is_no_number(change, predicted, expected):
    assert rules.adapted_damping(1.0, change, predicted, kfac.DampingAdaptation(interval=1, decay=0.5), 0) == expected


def test_a_very_wide_layer_gets_a_cheaper_factor():
    kernel = tf.Variable(tf.zeros((22_528, 2)))
    objective = lambda x: (tf.reduce_mean(x @ kernel), kfac.Normal(x @ kernel))
    optimizer = kfac.KfacOptimizer(objective, [kernel], learning_rate=0.1, cold_steps=0)
    assert not optimizer.step(normal(4, 22_528).astype(np.float32)).skipped
    assert "diag 22528 ⊗ 2" in optimizer.summary()
    assert "22,528 wide, over max_factor_size" in optimizer.summary()


def test_wide_outputs_full_blocks_and_series_get_cheaper_too():
    kernel, scale = random_variable(2, 5), random_variable(5)
    settings = {"max_factor_size": 4, "approximations": {"scale_shift": "full", "repeated_dense": "kron_series_1"}}
    optimizer = solved(lambda _, x: x @ kernel * scale, [kernel, scale], normal(3, 2, 2), **settings)[2]
    assert blocks_of(optimizer) == ["repeated_dense kron_out_diag", "scale_shift diagonal"]


@pytest.mark.parametrize(
    "settings",
    [{"learning_rate": 0.1}, {"momentum_type": "qmodel", "adapt_damping": kfac.DampingAdaptation(interval=1)}],
)
def test_batch_norm_advances_once_a_step_and_both_calls_of_a_layer_count(settings):
    dense, norm = keras.layers.Dense(3), keras.layers.BatchNormalization(momentum=0.5)
    x = (normal(6, 3) + 1).astype(np.float32)
    dense(norm(x))

    def objective(x):
        outputs = dense(x) + dense(norm(x, training=True))
        return tf.reduce_mean(outputs**2), kfac.Normal(outputs)

    optimizer = kfac.KfacOptimizer(objective, dense.weights + norm.trainable_variables, **settings, **IMMEDIATE)
    optimizer.step(x)
    both = np.r_[x, (x - x.mean(0)) / np.sqrt(x.var(0) + norm.epsilon)]
    np.testing.assert_allclose(optimizer.get_stats()[dense.kernel.path].fprop[0][:3, :3], both.T @ both / 12, atol=1e-5)
    optimizer.step(x)
    np.testing.assert_allclose(norm.moving_mean.numpy(), 0.75 * x.mean(0), rtol=1e-5)


def test_sequential_functional_and_subclassed_models_take_the_same_step():
    def parts():
        return [keras.layers.Dense(6, "tanh", dtype="float64"), keras.layers.Dense(3, dtype="float64")]

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__(dtype="float64")
            self.first, self.second = parts()

        def call(self, x):
            return self.second(self.first(x))

    inputs, (first, second), results = keras.Input((5,), dtype="float64"), parts(), []
    for model in (build_model(CASE), keras.Model(inputs, second(first(inputs))), Subclassed()):
        model(BATCHES[0][0])
        model.set_weights([np.array(array) for array in CASE["weights"]])
        run(
            kfac.KfacOptimizer(
                build_objective(CASE, model), model.trainable_variables, learning_rate=0.1, cold_steps=1
            ),
            0,
            3,
        )
        results.append(flat(model.get_weights()))
    np.testing.assert_allclose(results[1:], [results[0]] * 2)


def test_what_the_strict_search_refuses_falls_back_with_its_reason():
    w, a, b = random_variable(3, 3, name="w"), random_variable(3, name="a"), random_variable(3, name="b")
    predict = lambda _, x: tf.tanh(x @ w + a) @ w + b
    optimizer = solved(predict, [w, a, b], normal(4, 3))[2]
    assert blocks_of(optimizer) == ["generic diagonal", "scale_shift diagonal", "scale_shift diagonal"]
    assert "w fits (w, a) and (w, b)" in optimizer.summary()
    with pytest.raises(kfac.AmbiguousRegistrationError):
        solved(predict, [w, a, b], normal(4, 3), strict=True)


def test_a_use_behind_stop_gradient_or_in_a_penalty_does_not_count():
    w = random_variable(3, 3)

    def objective(x):
        outputs = x @ w - tf.stop_gradient(2 * x @ w)
        return tf.reduce_mean(outputs**2) + tf.nn.l2_loss(w), kfac.Normal(outputs)

    optimizer = kfac.KfacOptimizer(objective, [w], learning_rate=0.1, strict=True)
    optimizer.step(normal(4, 3))
    assert blocks_of(optimizer) == ["dense kron"]


def test_costly_factors_are_renewed_less_often_unless_a_period_is_given():
    def counts(width, **settings):
        kernel, x = random_variable(width, 2), normal(4, width)
        objective = lambda x: (tf.reduce_mean((x @ kernel) ** 2), kfac.Normal(x @ kernel))
        optimizer = kfac.KfacOptimizer(objective, [kernel], learning_rate=0.1, stats_decay=1.0, **settings)
        optimizer.step(x)
        optimizer.set_state({**optimizer.get_state(), "counters/steps": 2000})  # past the first, frequent ones
        refreshes = sum(optimizer.step(x).wait_seconds > 0 for _ in range(100))
        return optimizer.get_state()["statistics_weight/0.input"] - 1, refreshes

    (statistics, narrow), (_, wide) = counts(2), counts(200)
    assert 20 > statistics >= narrow > 3 * wide > 0
    assert counts(200, stats_period=2, refresh_period=25) == (50, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": 0.1, "dampng": 1}, "Did you mean 'damping'"),
        ({}, "needs a learning_rate"),
        ({"learning_rate": 0.1, "momentum_type": "nesterov"}, "must be one of regular"),
        ({"learning_rate": 0.1, "estimation_mode": "gradients"}, "must be one of sampled"),
        ({"momentum_type": "QModel", "norm_constraint": 0.1}, "Leave out norm_constraint"),
        ({"momentum_type": "qmodel", "momentum": 0.9}, "Leave out momentum"),
        ({"momentum_type": "qmodel_fixedmu", "learning_rate": 0.1}, "Leave out learning_rate"),
        ({"learning_rate": 0.1, "qmodel_rescale": 0.5}, "for the qmodel"),
        ({"learning_rate": 0.1, "damping": 0}, "damping must be above 0"),
        ({"learning_rate": 0.1, "eigenvalue_correction": True, "damping_mode": "factored"}, "Leave out damping_mode"),
        ({"learning_rate": np.nan}, "learning_rate must be"),
        ({"learning_rate": 0.1, "approximations": {"dens": "kron"}}, "Did you mean 'dense'"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        classifier(**settings)


@pytest.mark.parametrize(
    ("result", "settings", "message"),
    [
        (lambda z: tf.reduce_mean(z), {}, r"must return \(loss, distributions\)"),
        (lambda z: (z, kfac.Normal(z)), {}, "must be a scalar"),
        (lambda z: (tf.reduce_mean(z), z), {}, r"Expected kfac\.Categorical"),
        (lambda z: (tf.reduce_mean(z), []), {}, "No loss is registered"),
        (lambda z: (tf.reduce_mean(z), kfac.Normal(z)), {"estimation_mode": "empirical"}, "needs targets"),
    ],
)
def test_wrong_objectives(result, settings, message):
    w = random_variable(3, 2)
    with pytest.raises(ValueError, match=message):
        kfac.KfacOptimizer(lambda x: result(x @ w), [w], learning_rate=0.1, **settings).step(normal(4, 3))
