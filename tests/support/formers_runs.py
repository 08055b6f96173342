"""Small runs of the PaddleFormers Trainer, on one rank or on several."""

import contextlib
import gc
from functools import partial
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM, PretrainedModel
from paddleformers.transformers.conversion_utils import split_or_merge_func

from helpers import INF, assert_same_bits, get_driver
from twinstep.paddle import FusedAdamW
from twinstep.paddle.fleet import layers
from twinstep.trainers.paddleformers import fuse

STEPS, SAVED, LIMIT = 5, 3, 0.1
MASTER_GRAD = {"bf16": True, "amp_master_grad": True, "fp16_opt_level": "O1"}
FORMATS = "flex_checkpoint", "unified_checkpoint", "sharding_io"

gc.freeze()  # The Trainer collects often, and would walk all that was imported each time.


class Rows(paddle.io.Dataset):
    rows = np.random.default_rng(0).integers(32, size=(64, 8))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index], "labels": self.rows[index]}


def _configuration(args, **settings):
    config = LlamaConfig(**settings, num_attention_heads=2, num_key_value_heads=2)
    config.tensor_model_parallel_size = args.tensor_model_parallel_size
    config.tensor_parallel_rank = args.tensor_parallel_rank
    config.tensor_parallel_output = False
    return config


def llama(args):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    plain = {"_attn_implementation": "eager", "fuse_rms_norm": False}
    return LlamaForCausalLM(_configuration(args, **sizes, **plain))


class Narrow(PretrainedModel):
    """Paddle has no 16-bit arithmetic on a CPU, so its weights are widened in each pass. Tensor
    parallelism splits its head."""

    config_class = LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.parts = max(config.tensor_model_parallel_size, 1)
        self.embed = paddle.nn.Embedding(32, 16)
        self.head = paddle.nn.Linear(16, 32 // self.parts, bias_attr=False)
        self.to(dtype=config.narrow)
        self.head.weight.is_distributed = self.parts > 1

    @classmethod
    def _get_tensor_parallel_mappings(cls, config, is_split=True):
        ranks = config.tensor_model_parallel_size, config.tensor_parallel_rank
        return {"head.weight": partial(split_or_merge_func(is_split, *ranks), is_column=True)}

    def forward(self, input_ids, labels):
        embed, head = (param.astype("float32") for param in self.parameters())
        hidden = paddle.nn.functional.embedding(input_ids, embed)
        if self.parts > 1:
            group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
            logits = mp_ops._c_concat(mp_ops._c_identity(hidden, group) @ head, group)
        else:
            logits = hidden @ head
        return paddle.nn.functional.cross_entropy(logits, labels), logits


def narrow(args):
    return Narrow(_configuration(args, narrow="float16" if args.fp16 else "bfloat16"))


class Overflowing(Trainer):
    """The last rank's second step has gradients that are not finite."""

    def compute_loss(self, model, inputs, **keywords):
        loss = super().compute_loss(model, inputs, **keywords)
        is_last = paddle.distributed.get_rank() == paddle.distributed.get_world_size() - 1
        if is_last and self.state.global_step == 1:
            loss.register_hook(lambda gradient: gradient * INF)  # it would stop at such a loss
        return loss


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


class Run(TrainerCallback):
    """No setting has its default, and every step is clipped. Without `options` it is stock's."""

    def __init__(
        self,
        folder,
        options=None,
        layout=FORMATS[0],
        build=llama,
        kind=Trainer,
        given=(),
        **settings,
    ):
        own = {"learning_rate": 0.01, "weight_decay": 0.5, "adam_beta1": 0.7, "adam_epsilon": 1e-6}
        own |= {"max_grad_norm": LIMIT, "max_steps": STEPS, "save_steps": SAVED, "logging_steps": 1}
        own |= {"save_checkpoint_format": layout, "load_checkpoint_format": layout}
        own |= {"device": "cpu", "report_to": "none", "amp_master_grad": False}
        own |= {"per_device_train_batch_size": 2, "convert_from_hf": False, "save_to_hf": False}
        if paddle.distributed.get_world_size() > 1:
            # Under fleet the Trainer cannot clip without amp_master_grad.
            own |= {"local_rank": paddle.distributed.get_rank(), **MASTER_GRAD}
        if layout == "sharding_io" and settings.get("sharding"):
            own |= {"load_sharded_model": True}
        fleet.base.topology._HYBRID_PARALLEL_GROUP = None  # or it would keep the last topology
        helper = paddle.distributed.parallel.parallel_helper
        with mock.patch.object(helper, "_is_parallel_ctx_initialized", lambda: False):
            args = TrainingArguments(output_dir=str(folder), **own | settings)
        if paddle.distributed.get_world_size() == 1:
            fleet.init(is_collective=True)  # A flex load asks for the topology, even on one rank.
        self.checkpoint = f"{folder}/checkpoint-{SAVED}"
        with paddle.utils.unique_name.guard():
            self.model = build(args)
        rng = np.random.default_rng(0), np.random.default_rng(1 + args.tensor_parallel_rank)
        for param in self.model.parameters():
            values = rng[bool(param.is_distributed)].normal(0, 0.3, param.shape)
            param.set_value(paddle.to_tensor(values, "float32").astype(param.dtype))
        self.trainer = kind(self.model, args=args, train_dataset=Rows(), **dict(given))
        self.trainer.add_callback(self)
        self.log = []
        self.scaler = None if options is None else fuse(self.trainer, **options)

    def train(self, resume=None):
        with paddle.utils.unique_name.guard():  # for the names of stock's state
            self.trainer.train(resume and resume.checkpoint)
        if paddle.distributed.get_world_size() > 1:
            paddle.distributed.barrier()
        return self

    @property
    def optimizer(self):
        return layers(self.trainer.optimizer)[-1]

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


def assert_close(run, stock):
    np.testing.assert_allclose(run.logged("loss")[-2:], stock.logged("loss")[-2:], rtol=1e-5)
    np.testing.assert_allclose(run.weights(), stock.weights(), atol=2e-6)


def check_resumes(folder, options, layout, **settings):
    """Returns the unbroken run, whose bits the resumed one has."""
    unbroken = Run(folder / "ours", options, layout, **settings).train()
    resumed = Run(folder / "resumed", options, layout, **settings).train(unbroken)
    assert len(resumed.logged("loss")) == STEPS - SAVED
    assert_same_bits(resumed.state(), unbroken.state())
    assert resumed.logged("global_norm") == unbroken.logged("global_norm")[SAVED:]
    return unbroken


def check_beside_stock(folder, layout, **settings):
    """Each goes on from the other's checkpoint, too."""
    ours = check_resumes(folder, {}, layout, **settings)
    stock = Run(folder / "stock", None, layout, **settings).train()
    assert type(ours.optimizer) is FusedAdamW and type(stock.optimizer) is paddle.optimizer.AdamW
    assert len(ours.logged("global_norm")) == STEPS and min(ours.logged("global_norm")) > LIMIT
    assert_close(ours, stock)
    assert_close(Run(folder / "forth", {}, layout, **settings).train(stock), stock)
    assert_close(Run(folder / "back", None, layout, **settings).train(ours), stock)
    return ours, stock
