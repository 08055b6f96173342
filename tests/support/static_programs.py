"""Builds and runs Paddle's static programs, and leaves Paddle in dynamic mode."""

from contextlib import contextmanager

import numpy as np

from helpers import normal

SHAPES = [(5, 7), (4100,), ()]


@contextmanager
def building(paddle, main=None, startup=None):
    main, startup = main or paddle.static.Program(), startup or paddle.static.Program()
    paddle.enable_static()
    try:
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            yield main, startup
    finally:
        paddle.disable_static()


class Static:
    """A program with its own scope, whose gradients are fed."""

    def __init__(self, d, make, dtype="float32", shapes=SHAPES, attributes=None, append=None):
        paddle = self.paddle = d.lib
        with building(paddle) as (self.main, self.startup):
            zero = paddle.nn.initializer.Constant(0)
            self.params = [
                paddle.create_parameter(shape, dtype, f"p{i}", default_initializer=zero)
                for i, shape in enumerate(shapes)
            ]
            (attributes or list)(self.params)
            grads = [paddle.static.data(f"g{i}", shape, dtype) for i, shape in enumerate(shapes)]
            self.optimizer = make(self.params)
            if append is None:
                self.optimizer.apply_gradients(list(zip(self.params, grads, strict=True)))
            else:
                append(self.optimizer, self.params, grads)
        place = paddle.CPUPlace() if d.device == "cpu" else paddle.CUDAPlace(0)
        self.scope, self.executor = paddle.static.Scope(), paddle.static.Executor(place)
        with self.running():
            self.executor.run(self.startup)
            for i, shape in enumerate(shapes):
                self.tensor(f"p{i}").set(first_weight(i, shape, dtype), place)

    @contextmanager
    def running(self):
        static = self.paddle.static
        with building(self.paddle, self.main, self.startup), static.scope_guard(self.scope):
            yield static

    def tensor(self, name):
        return self.scope.find_var(name).get_tensor()

    def step(self, grads, fetch=list):
        with self.running():
            return self.executor.run(self.main, {f"g{i}": g for i, g in enumerate(grads)}, fetch())

    def weights(self):
        return [np.array(self.tensor(param.name)) for param in self.params]

    def save(self, path):
        with self.running() as static:
            static.save(self.main, str(path))

    def load(self, path):
        with self.running() as static:
            static.load(self.main, str(path), self.executor)


def first_weight(index, shape, dtype="float32"):
    return normal(shape, 100 + index, dtype=dtype)


def gradients(step, dtype="float32", shapes=SHAPES):
    return [normal(shape, 10 * step + i, dtype=dtype) for i, shape in enumerate(shapes)]


def advance(optimizer):
    getattr(optimizer._learning_rate, "step", list)()


def train(program, steps, dtype="float32"):
    for step in steps:
        program.step(gradients(step, dtype))
        advance(program.optimizer)
    return program.weights()


def cosine(paddle):
    return paddle.optimizer.lr.CosineAnnealingDecay(0.01, 9)
