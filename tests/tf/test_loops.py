"""Training loops of the user's own: tapes, bare variables, modules and v1 graphs."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import mlflow_gradhealth as gh
from mlflow_gradhealth.frameworks.tensorflow import tensors
from tests.support import record, warnings_of
from tests.tf.support import (
    BATCH,
    assert_matches,
    batches,
    cross_entropy,
    data,
    fit,
    mlp,
    norm,
    reference,
    same_with_and_without,
    table,
)

v1 = tf.compat.v1


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy()(y, model(x, training=True))
    return loss, tape.gradient(loss, model.trainable_variables)


@pytest.mark.parametrize("xla", [False, True])
def test_a_step_that_returns_nothing_keeps_every_bit(xla):
    def training():
        keras.utils.set_random_seed(0)
        layers, rng, optimizer = keras.layers, np.random.default_rng(0), keras.optimizers.Adam(0.01)
        x = layers.Dense(16)(given := keras.Input((6, 16)))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
        model = keras.Model(given, layers.Dense(4, kernel_regularizer="l2")(layers.Flatten()(x)))
        optimizer.build(model.trainable_variables)

        @tf.function(jit_compile=xla)
        def step(x, y):
            gradients, _ = tf.clip_by_global_norm(gradients_of(model, x, y)[1], 0.5)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

        for _ in range(10):
            step(rng.normal(size=(16, 6, 16)).astype("float32"), rng.integers(4, size=16))
        return model.get_weights()

    run_id = same_with_and_without(training)
    steps = gh.history(run_id)
    assert list(steps["clipped_grad_norm"]) == pytest.approx([0.5] * 10)
    assert list(steps["loss"].isna()) == [xla] * 10
    assert any("the loss of an XLA-compiled step" in note for note in gh.diagnose(run_id).attrs["notes"]) == xla


@pytest.mark.parametrize("way", ["eager", "function", "xla", "concrete", "graph loop", "inner function", "split"])
def test_tape_loop(way):
    def training():
        model, optimizer, calls = mlp(), keras.optimizers.Adam(0.01), []
        optimizer.build(model.trainable_variables)
        backward = tf.function(gradients_of) if way == "split" else gradients_of

        def step(x, y):
            calls.append(1)
            loss, gradients = backward(model, x, y)
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
            return loss

        run = step if way in ("eager", "graph loop", "split") else tf.function(step, jit_compile=way == "xla")
        run = run.get_concrete_function(*batches(1)[0]) if way == "concrete" else run

        @tf.function
        def epoch(dataset):
            total = 0.0
            for x, y in dataset:
                total += run(x, y)
            return total

        if way in ("graph loop", "inner function"):
            losses = epoch(tf.data.Dataset.from_tensor_slices(data(6)).batch(BATCH))
        else:
            losses = [run(x, y) for x, y in batches(6)]
        return [losses, model.get_weights(), len(calls)]

    run_id = same_with_and_without(training)
    assert_matches(run_id, reference(mlp(), keras.optimizers.Adam(0.01), batches(6)))
    assert list(gh.history(run_id)["lr"]) == pytest.approx([0.01] * 6)
    activations = gh.history(run_id, "activations", steps=[0]).set_index("layer")
    assert list(activations.index) == ["(input)", "hidden", "relu", "head"]
    if way == "eager":
        (x, y), model = batches(1)[0], mlp()
        with tf.GradientTape() as tape:
            hidden = model.layers[0](x)
            loss = cross_entropy()(y, model.layers[2](tf.nn.relu(hidden)))
        assert activations.loc["hidden", "grad_norm"] == pytest.approx(norm(tape.gradient(loss, hidden)), rel=1e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_clipping_and_accumulating_by_hand(traced):
    def training(parts):
        model, optimizer = mlp(), keras.optimizers.SGD(0.1)

        def step(x, y):
            halves = [
                gradients_of(model, *half)[1] for half in zip(tf.split(x, parts), tf.split(y, parts), strict=True)
            ]
            clipped = tf.clip_by_global_norm(halves[0], 0.1)[0]
            optimizer.apply(
                clipped if parts == 1 else tf.nest.map_structure(tf.add, *halves), model.trainable_variables
            )

        (tf.function(step) if traced else step)(*batches(1)[0])

    loss, named = reference(mlp(), keras.optimizers.SGD(0.1), batches(1))[0]
    total = norm(*(gradient for gradient, _, _ in named.values()))
    row = gh.history(record(lambda: training(1))).iloc[0]
    assert [row["grad_norm"], row["clipped_grad_norm"]] == pytest.approx([total, 0.1], rel=1e-4)
    steps = gh.history(record(lambda: training(2)))
    assert steps[["loss", "grad_norm", "backward_passes"]].values.tolist() == [pytest.approx([2 * loss, 2 * total, 2])]


@pytest.mark.parametrize("traced", [False, True])
def test_recomputation_is_no_second_backward_pass(traced):
    def training():
        model, optimizer = mlp(), keras.optimizers.SGD(0.1)
        saving = tf.recompute_grad(lambda x: model(x))

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = cross_entropy()(y, saving(x))
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        run = tf.function(step) if traced else step
        for x, y in batches(3):
            run(x, y)
        return model.get_weights()

    run_id = same_with_and_without(training)
    assert_matches(run_id, reference(mlp(), keras.optimizers.SGD(0.1), batches(3)))
    assert set(gh.history(run_id)["backward_passes"]) == {1}
    assert warnings_of(run_id).empty
    if traced:
        assert unordered_reads(lambda: record(training)) == []


def test_no_update_can_overtake_a_read():
    assert unordered_reads(lambda: record(lambda: fit(mlp(keras.layers.BatchNormalization), steps=1))) == []


def unordered_reads(training):
    """Reads of a variable that the optimised graph lets race with its update. A race seldom shows by itself."""
    context.enable_run_metadata()
    try:
        training()
        graphs = [traced.post_optimization_graph for traced in context.export_run_metadata().function_graphs]
    finally:
        context.disable_run_metadata()
    nodes = {node.name: node for node in max(graphs, key=lambda graph: len(graph.node)).node}

    @functools.cache
    def before(name):
        return {name}.union(*(before(given.lstrip("^").partition(":")[0]) for given in nodes[name].input))

    writes = [node for node in nodes.values() if node.op == "AssignSubVariableOp"]
    assert writes
    return [n.name for w in writes for n in nodes.values() if w.input[0] in n.input and n.name not in before(w.name)]


class Dense(tf.Module):
    def __init__(self, kernel, bias):
        self.w, self.b = tf.Variable(kernel), tf.Variable(bias)

    def __call__(self, x):
        return tf.matmul(x, self.w) + self.b


class Net(tf.Module):
    def __init__(self):
        weights = mlp().get_weights()
        self.hidden, self.head = Dense(*weights[:2]), Dense(*weights[2:])

    def __call__(self, x, training):
        return self.head(tf.nn.relu(self.hidden(x)))


def renamed(expected, name):
    return [(loss, {name(*path.split("/")[1:]): value for path, value in named.items()}) for loss, named in expected]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("by", ["keras", "v1", "hand"])
def test_module(by, traced):
    def training():
        net = Net()
        optimizer = keras.optimizers.SGD(0.1) if by == "keras" else v1.train.GradientDescentOptimizer(0.1)

        def step(x, y):
            pairs = list(zip(gradients_of(net, x, y)[1], net.trainable_variables, strict=True))
            if by != "hand":
                optimizer.apply_gradients(pairs)
            for gradient, variable in pairs if by == "hand" else ():
                variable.assign_sub(0.1 * gradient)

        run = tf.function(step) if traced else step
        for x, y in batches(4):
            run(x, y)
        return [variable.numpy() for variable in net.variables]

    run_id = same_with_and_without(training)
    expected = reference(mlp(), keras.optimizers.SGD(0.1), batches(4))
    assert_matches(run_id, renamed(expected, lambda layer, leaf: f"{layer}.{'w' if leaf == 'kernel' else 'b'}"))
    assert set(gh.history(run_id)["model"]) == {"Net"}
    assert list(gh.history(run_id, "activations", steps=[0])["layer"]) == ["(input)", "hidden", "hidden:relu", "head"]
    assert warnings_of(run_id).empty


@pytest.mark.parametrize("traced", [False, True])
def test_two_optimizers_are_two_streams(traced):
    def training():
        keras.utils.set_random_seed(0)
        maker = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64, name="made")], name="maker")
        judge = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, name="score")], name="judge")
        optimizers = [keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.01)]

        def step(x):
            with tf.GradientTape() as first, tf.GradientTape() as second:
                fake = tf.reduce_mean(tf.nn.softplus(judge(maker(x[:, 20:24]))))
                losses = [-fake, fake + tf.reduce_mean(tf.nn.softplus(-judge(x)))]
            for tape, loss, model, optimizer in zip((first, second), losses, (maker, judge), optimizers, strict=True):
                optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return losses

        run = tf.function(step) if traced else step
        seen[:] = [run(x) for x, _ in batches(3)]
        return [maker.get_weights(), judge.get_weights()]

    seen = []
    run_id = same_with_and_without(training)
    steps, parameters = gh.history(run_id), gh.history(run_id, "parameters")
    assert list(steps["loss"]) == pytest.approx(list(np.transpose(seen).ravel()))
    assert set(zip(parameters["optimizer"], parameters["layer"], strict=True)) == {("SGD", "made"), ("Adam", "score")}


def test_mirrored_loop():
    def training():
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        with strategy.scope():
            model, optimizer = mlp(), keras.optimizers.SGD(0.1)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        run = tf.function(lambda batch: strategy.run(step, batch))
        for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices(data(4)).batch(BATCH)):
            run(batch)
        return model.get_weights()

    assert_matches(same_with_and_without(training), reference(mlp(), keras.optimizers.SGD(0.1), batches(4)))


def test_numbers_on_an_accelerator_are_read_some_steps_later(monkeypatch):
    def training():
        model, optimizer = mlp(), keras.optimizers.SGD(0.1)
        step = tf.function(lambda x, y: optimizer.apply(gradients_of(model, x, y)[1], model.trainable_variables))
        for x, y in batches(12):
            step(x, y)

    monkeypatch.setattr(tensors, "on_host", lambda value: not isinstance(value, tf.Tensor))
    steps = gh.history(record(training, log_every_n_steps=9))
    expected = reference(mlp(), keras.optimizers.SGD(0.1), batches(12))
    assert list(steps["loss"]) == pytest.approx([loss for loss, _ in expected], rel=1e-4)
    assert list(steps.loc[steps["detail"], "step"]) == [0, 9]


@pytest.mark.parametrize("on_host", [False, True])
def test_large_tensors_are_reduced_exactly(on_host, monkeypatch):
    monkeypatch.setattr(tensors, "on_host", lambda value: on_host)
    values = np.random.default_rng(0).normal(size=(300, 70)).astype("float32").clip(0)
    found, slow = tensors.ARRAYS.digest(tf.constant(values), -1, 2048), tensors.Digest.of(values, -1, 2048)
    for name in ("size", "total", "norm", "zeros", "non_finite", "unit_min", "unit_max", "sample"):
        assert getattr(found, name) == pytest.approx(getattr(slow, name), rel=1e-5)


def v1_network(resource, dropout=0.0):
    """Case J: each layer's variables are made outside the name scope of its operations."""
    names = ["W1", "b1", "W2", "b2"]
    w1, b1, w2, b2 = (v1.Variable(w, name=n, use_resource=resource) for w, n in zip(WEIGHTS, names, strict=True))
    x, y = v1.placeholder(tf.float32, (None, 64)), v1.placeholder(tf.int64, (None,))
    with tf.name_scope("hidden"):
        hidden = tf.nn.relu(x @ w1 + b1)
    with tf.name_scope("head"):
        logits = (tf.nn.dropout(hidden, dropout) if dropout else hidden) @ w2 + b2
    return x, y, tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


WEIGHTS = mlp().get_weights()


@pytest.mark.parametrize("resource", [False, True])
def test_v1_session(resource):
    def training():
        given = [(x.numpy(), y.numpy()) for x, y in batches(4)]
        with tf.Graph().as_default() as graph:
            x, y, loss = v1_network(resource)
            train = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
            with v1.Session() as session:
                session.run(v1.global_variables_initializer())
                graph.finalize()
                for images, labels in given:
                    assert session.run({"train": train}, {x: images, y: labels}) == {"train": None}
                return [session.run(v1.trainable_variables()), graph.version]

    run_id = same_with_and_without(training)
    expected = reference(mlp(), keras.optimizers.SGD(0.1), batches(4))
    number = {"hidden": 1, "head": 2}
    assert_matches(run_id, renamed(expected, lambda layer, leaf: f"{'W' if leaf == 'kernel' else 'b'}{number[layer]}"))
    steps = gh.history(run_id)
    assert list(steps["lr"]) == pytest.approx([0.1] * 4)
    assert steps["graph_size"].nunique() == 1
    homes = dict(table(run_id, "weight").set_index("parameter")["layer"])
    assert homes == {"W1": "hidden", "b1": "hidden", "W2": "head", "b2": "head"}
    assert list(gh.history(run_id, "activations", steps=[0])["layer"]) == ["(input)", "hidden", "hidden:relu", "head"]


def test_v1_monitored_session_with_dropout_clipping_and_a_grouped_update():
    def training():
        images, labels = data(4)
        with tf.Graph().as_default():
            v1.set_random_seed(0)
            x, y, loss = v1_network(True, dropout=0.5)
            step = v1.train.get_or_create_global_step()
            optimizer = v1.train.AdamOptimizer(v1.train.exponential_decay(0.01, step, 1, 0.5))
            gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
            clipped, total = tf.clip_by_global_norm(gradients, 0.01)
            train = tf.group(optimizer.apply_gradients(zip(clipped, variables, strict=True), step))
            with v1.train.MonitoredSession() as session:
                seen[:] = [session.run([train, loss, total], {x: images, y: labels})[1:] for _ in range(4)]
                return [list(seen), session.run(list(variables))]

    seen = []
    steps = gh.history(same_with_and_without(training))
    assert steps[["loss", "grad_norm"]].to_numpy() == pytest.approx(np.array(seen), rel=1e-5)
    assert list(steps["clipped_grad_norm"]) == pytest.approx([0.01] * 4, rel=1e-5)
    assert list(steps["lr"]) == pytest.approx([0.01, 0.005, 0.0025, 0.00125])


@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_before_an_update_by_hand_and_a_pass_that_is_thrown_away(by_hand):
    def training():
        model, optimizer = mlp(), keras.optimizers.SGD(0.1)
        for x, y in batches(3):
            for scale in (1,) if by_hand else (7, 1):
                with tf.GradientTape() as tape:
                    loss = scale * cross_entropy()(y, model(x))
                gradients = tape.gradient(loss, model.weights)
            losses.append(float(loss))
            if not by_hand:
                optimizer.apply(gradients, model.weights)
                continue
            for weight, gradient in zip(model.weights, tf.clip_by_global_norm(gradients, 0.05)[0], strict=True):
                weight.assign_sub(gradient)

    losses = []
    steps = gh.history(record(training))
    assert steps["loss"].tolist() == pytest.approx(losses)
    assert not by_hand or steps["clipped_grad_norm"].tolist() == pytest.approx([0.05] * 3, rel=1e-4)
