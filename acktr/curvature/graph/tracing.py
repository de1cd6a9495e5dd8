"""What is computed in the traced graph of the objective: gradients, backward signals and curvature products."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from acktr.compute.batching import count_examples
from acktr.compute.variables import Variable, handle_in, key_of, names_of
from acktr.curvature.blocks import BY_NAME
from acktr.curvature.blocks.kind import Moment, Plan, Signals
from acktr.curvature.distributions import Bernoulli, Distribution, Normal
from acktr.curvature.examples import Examples, count_steps_outside
from acktr.curvature.graph.collection import LayerCollection
from acktr.curvature.graph.search import search
from acktr.curvature.layers import RESHAPES
from acktr.curvature.settings import KfacSettings

_ELEMENTWISE = RESHAPES | {"BiasAdd", "Sigmoid", "Tanh"}
_WIDE = 256  # outputs, from which a full G is worth sparing

Objective = Callable[..., Any]


def _call(objective: Objective, batch: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return objective(*batch, **keywords)


class Trace:
    """One run of the objective on one piece of a batch, inside a tf.function."""

    def __init__(
        self,
        objective: Objective,
        variables: Sequence[Variable],
        layers: LayerCollection,
        batch: Sequence[Any],
        mask: Any,
        lots: Any = None,
    ) -> None:
        keywords = {"layers": layers} if "layers" in inspect.signature(objective).parameters else {}
        # Only the user's code goes through AutoGraph, which is slow.
        result = tf.autograph.to_graph(_call)(objective, batch, keywords)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            raise ValueError(
                "The objective must return (loss, distributions), such as (loss, kfac.Categorical(logits))."
            )
        self.loss, predicted, self.aux = result[0], result[1], result[2] if len(result) == 3 else None
        if not tf.is_symbolic_tensor(self.loss) or self.loss.shape.rank:
            raise ValueError("The objective's loss must be a scalar tensor. Return the mean over the batch.")
        for distribution in predicted if isinstance(predicted, tuple | list) else [predicted] * (predicted is not None):
            layers.register_loss(distribution)
        self.layers, self.variables = layers, variables
        self.dtype = compute_dtype(variables)
        self._handles = {key_of(variable): handle_in(self.loss.graph, variable) for variable in variables}
        self._losses = layers.tower_losses()
        size, count = count_examples(batch), max(len(self._losses), 1)
        if size % count:
            raise ValueError(f"A batch of {size} cannot be shared equally by {count} towers. Change its size.")
        parts = [[None] * count if whole is None else tf.split(whole, count) for whole in (mask, lots)]
        self._towers = [Examples(size // count, self.dtype, *own) for own in zip(*parts, strict=True)]

    def gradient(self, scale: Any = None) -> list[tf.Tensor]:
        """The backward pass carries `scale` times the gradient, so that float16 does not round it to zero."""
        start = None if scale is None else tf.cast(scale, self.loss.dtype)
        gradients = tf.gradients(self.loss, list(self._handles.values()), start)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss depends on none of ({names_of(self.variables)}). Pass the model's own variables."
            )
        dense = [self._dense(gradient, variable) for gradient, variable in zip(gradients, self.variables, strict=True)]
        return dense if start is None else [tensor / tf.cast(start, self.dtype) for tensor in dense]

    def plan(self, settings: KfacSettings) -> Plan:
        """Find the layers that the objective did not register, and choose their blocks."""
        size = self._towers[0].size
        if self.layers.losses:
            search(self.layers, self.variables, size, strict=settings.strict)
        self.layers.finalize(self.variables)
        for layer in self.layers.layers:
            rows = [(use.outputs.shape[0], use.outputs.shape[1:2]) for uses in layer.towers for use in uses]
            fits = all(first is None or first % size == 0 or second == [size] for first, second in rows)
            if layer.batch_size not in (None, size) or not fits:
                raise ValueError(
                    f"{layer} is not registered on this batch of {size}. Use one replica's and tower's size."
                )
        if settings.estimation_mode != "empirical":
            self._diagonalize_output_layer()
        plan = Plan(self.variables, settings)
        plan.blocks = [block for layer in self.layers.layers for block in BY_NAME[layer.kind](layer, plan).blocks()]
        return plan

    def statistics(self, plan: Plan, mode: str, seed: tf.Tensor, basis: Any = None) -> dict[str, Moment]:
        passes = []
        for tower, (losses, examples) in enumerate(zip(self._losses, self._towers, strict=True)):
            tower_seed = tf.random.experimental.stateless_fold_in(seed, tower)
            sources = _sources(losses, examples, mode, tower_seed)
            passes.append([self._backward(tower, source) for source in sources])
        return plan.measure(self._towers, passes, basis)

    def curvature_products(self, directions: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
        """Return Σₙ w (BᵀJx)·(BᵀJy) for each pair of directions, flattened, and then the number of examples."""
        outputs = [z for losses in self._losses for loss in losses for z in loss.parameters]
        # Jᵀu is linear in u, so its gradient in u along x is Jx. That needs no second run of the model.
        probes = [tf.zeros_like(z) + 0 for z in outputs]
        pulled = tf.gradients(outputs, list(self._handles.values()), probes)
        live = [(tf.convert_to_tensor(g), index) for index, g in enumerate(pulled) if g is not None]
        projected = []
        for direction in directions:
            along = [tf.cast(direction[index], g.dtype) for g, index in live]
            tangents = iter(tf.gradients([g for g, _ in live], probes, along, unconnected_gradients="zero"))
            parts = []
            for losses, examples in zip(self._losses, self._towers, strict=True):
                for loss in losses:
                    roots = loss.root_transpose([tf.convert_to_tensor(next(tangents)) for _ in loss.parameters])
                    parts += [
                        _masked(_root_weight(loss) * u, z, examples)
                        for u, z in zip(roots, loss.parameters, strict=True)
                    ]
            projected.append(tf.concat([tf.reshape(tf.cast(part, self.dtype), [-1]) for part in parts], 0))
        matrix = tf.stack(projected)
        count = tf.add_n([examples.count() for examples in self._towers])
        return tf.concat([tf.reshape(tf.matmul(matrix, matrix, transpose_b=True), [-1]), [count]], 0)

    def _diagonalize_output_layer(self) -> None:
        """Where a layer's outputs each give an independent distribution, G is diagonal but for sampling noise."""
        (first, *others), *_ = self._losses
        if others or len(first.parameters) > 1 or not isinstance(first, Bernoulli | Normal):
            return
        path = [first.parameters[0]]
        while path[-1].op.type in _ELEMENTWISE:
            path.append(path[-1].op.inputs[0])
        for layer in self.layers.layers:
            if (layer.kind, layer.approximation, layer.by_hand) == ("dense", "kron", False):
                use = layer.towers[0][0]
                if use.width > _WIDE and any(use.outputs is tensor for tensor in path):
                    layer.approximation = "kron_out_diag"

    def _backward(self, tower: int, source: list[tuple[tf.Tensor, tf.Tensor]]) -> Signals:
        """Run one backward pass. What it does not reach, such as the other head of a network, gets zero."""
        generic = {key_of(v) for layer in self.layers.layers if layer.kind == "generic" for v in layer.variables}
        wanted = [use.outputs for layer in self.layers.layers for use in layer.towers[tower]]
        wanted += [handle for key, handle in self._handles.items() if key in generic]
        vectors = [tf.stop_gradient(_masked(u, z, self._towers[tower])) for z, u in source]
        found = dict(zip((t.ref() for t in wanted), tf.gradients([z for z, _ in source], wanted, vectors), strict=True))

        def signal(at: Any) -> tf.Tensor:
            if not tf.is_symbolic_tensor(at):
                return self._dense(found[self._handles[key_of(at)].ref()], at)
            if found[at.ref()] is None:
                return tf.zeros_like(at)
            return tf.ensure_shape(tf.convert_to_tensor(found[at.ref()]), at.shape)

        return signal

    def _dense(self, gradient: Any, variable: Variable) -> tf.Tensor:
        if gradient is None:
            return tf.zeros(variable.shape, self.dtype)
        return tf.ensure_shape(tf.cast(tf.convert_to_tensor(gradient), self.dtype), variable.shape)


def compute_dtype(variables: Sequence[Variable]) -> tf.DType:
    return tf.float64 if any(variable.dtype == "float64" for variable in variables) else tf.float32


def _sources(
    losses: list[Distribution], examples: Examples, mode: str, seed: tf.Tensor
) -> Iterator[list[tuple[tf.Tensor, tf.Tensor]]]:
    """Yield, for each backward pass, the outputs z and the vectors u to send back from them."""
    if mode == "exact":
        for loss in losses:
            for unit in _unit_vectors(loss, examples):
                yield [(z, _root_weight(loss) * u) for z, u in zip(loss.parameters, loss.root(unit), strict=True)]
        return
    source = []
    for index, loss in enumerate(losses):
        if mode == "sampled":
            targets, scale = loss.sample(tf.random.experimental.stateless_fold_in(seed, index)), _root_weight(loss)
        elif loss.targets is None:
            raise ValueError(f"estimation_mode='empirical' needs targets. Pass targets= to kfac.{type(loss).__name__}.")
        else:
            targets, scale = loss.targets, tf.cast(loss.weight, loss.dtype)
        source += [(z, scale * u) for z, u in zip(loss.parameters, loss.score(targets), strict=True)]
    yield source


def _unit_vectors(loss: Distribution, examples: Examples) -> Iterator[list[tf.Tensor]]:
    """Yield eₖ for each coordinate k of one example's parameters, the same k for all examples."""
    for index, z in enumerate(loss.parameters):
        if not z.shape.is_fully_defined():
            raise ValueError(f"estimation_mode='exact' needs outputs of a static shape, not {z.shape}. Use 'sampled'.")
        coordinates = z.shape.num_elements() // examples.size
        for k in range(coordinates):
            rows = tf.tile(tf.one_hot([k], coordinates), [examples.size, 1])
            unit = examples.from_rows(rows, z, count_steps_outside(z, examples.size))
            yield [unit if other == index else tf.zeros_like(p) for other, p in enumerate(loss.parameters)]


def _root_weight(loss: Distribution) -> Any:
    return tf.sqrt(tf.cast(loss.weight, loss.dtype)) if tf.is_tensor(loss.weight) else loss.weight**0.5


def _masked(vector: tf.Tensor, output: tf.Tensor, examples: Examples) -> tf.Tensor:
    if examples.mask is None:
        return vector
    steps = count_steps_outside(output, examples.size)
    return examples.from_rows(examples.masked(examples.rows(vector, 1, steps)), output, steps)
