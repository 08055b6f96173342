"""What the runs of PaddleFormers' Trainer and of PaddleNLP's have in common."""

import contextlib
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import tensor_fusion_helper

from helpers import assert_same_bits, get_driver
from twinstep.paddle import FusedAdamW
from twinstep.paddle.fleet import layers

STEPS, SAVED, LIMIT = 5, 3, 0.1
SETTINGS = {"learning_rate": 0.01, "weight_decay": 0.5, "adam_beta1": 0.7, "adam_epsilon": 1e-6}
SETTINGS |= {"max_grad_norm": LIMIT, "max_steps": STEPS, "save_steps": SAVED, "logging_steps": 1}
SETTINGS |= {"device": "cpu", "report_to": "none", "per_device_train_batch_size": 2}


class Rows(paddle.io.Dataset):
    rows = np.random.default_rng(0).integers(32, size=(64, 8))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


@contextlib.contextmanager
def as_on_gpus():
    """Stands in for what Paddle has only on GPUs: the moves that a flex load makes to one, a wait,
    a reduce-scatter, and the collectives of tensor parallelism."""
    dist = paddle.distributed

    def reduce_scatter(part, whole, op, group, sync_op):
        total = whole.clone()
        task = dist.all_reduce(total, op, group)
        part.copy_(total.split(group.nranks)[group.rank], False)
        return task

    class Concat(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, tensor):
            dist.all_gather(parts := [], tensor)
            return paddle.concat(parts, -1)

        @staticmethod
        def backward(context, gradient):
            return gradient.split(dist.get_world_size(), -1)[dist.get_rank()]

    def on_calc_stream(group, tensor, op):
        group.all_reduce(tensor, op, True)

    with (
        mock.patch.object(paddle.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        mock.patch.object(tensor_fusion_helper, "get_current_device_type", lambda: "gpu"),
        mock.patch.object(
            fleet.meta_parallel.TensorParallel, "_pre_forward", lambda *_, **__: None
        ),
        mock.patch.object(mp_ops._C_ops, "c_concat", lambda tensor, *_: Concat.apply(tensor)),
        mock.patch.object(paddle.device, "synchronize", lambda: None),
        mock.patch.object(dist, "reduce_scatter", reduce_scatter),
        mock.patch.object(mp_ops._C_ops, "c_identity", lambda tensor, *_: tensor.clone()),
        mock.patch.object(
            paddle.base.core.ProcessGroupGloo, "all_reduce_on_calc_stream", on_calc_stream
        ),
    ):
        yield


class TrainerRun:
    """A subclass builds the `model` and the `trainer`, and is one of that trainer's callbacks."""

    def train(self, resume=None):
        with paddle.utils.unique_name.guard():  # for the names of stock's state
            self.trainer.train(resume and resume.checkpoint)
        if paddle.distributed.get_world_size() > 1:
            paddle.distributed.barrier()
        return self

    @property
    def optimizer(self):
        inner = layers(self.trainer.optimizer)[-1]
        return vars(inner).get("_inner_opt", inner)  # of shard_optimizer's wrapper

    def on_log(self, args, state, control, logs, **others):
        self.log.append(logs)

    def logged(self, key):
        return [line[key] for line in self.log if key in line]

    def state(self):
        """All that this rank's optimizer holds, and the scaler."""
        d, optimizer = get_driver("paddle"), self.optimizer
        held = [d.state(optimizer, p) for p in optimizer._parameter_list]
        scaler = self.scaler.get_scale() if self.scaler else 0
        return [self.weights(), held, optimizer.skipped_steps.item(), scaler]

    def weights(self):
        return np.concatenate(
            [p.astype("float32").numpy().ravel() for p in self.model.parameters()]
        )

    @classmethod
    def check_resumes(cls, folder, options, layout, **settings):
        """Returns the unbroken run, whose bits the resumed one has."""
        unbroken = cls(folder / "ours", options, layout, **settings).train()
        resumed = cls(folder / "resumed", options, layout, **settings).train(unbroken)
        assert len(resumed.logged("loss")) == STEPS - SAVED
        assert_same_bits(resumed.state(), unbroken.state())
        assert resumed.logged("global_norm") == unbroken.logged("global_norm")[SAVED:]
        return unbroken

    @classmethod
    def check_beside_stock(cls, folder, layout, **settings):
        """Each goes on from the other's checkpoint, too."""
        ours = cls.check_resumes(folder, {}, layout, **settings)
        stock = cls(folder / "stock", None, layout, **settings).train()
        assert type(ours.optimizer) is FusedAdamW
        assert type(stock.optimizer) is paddle.optimizer.AdamW
        assert len(ours.logged("global_norm")) == STEPS and min(ours.logged("global_norm")) > LIMIT
        assert_close(ours, stock)
        assert_close(cls(folder / "forth", {}, layout, **settings).train(stock), stock)
        assert_close(cls(folder / "back", None, layout, **settings).train(ours), stock)
        return ours, stock


def assert_close(run, stock):
    np.testing.assert_allclose(run.logged("loss")[-2:], stock.logged("loss")[-2:], rtol=1e-5)
    np.testing.assert_allclose(run.weights(), stock.weights(), atol=2e-6)
