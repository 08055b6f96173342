"""Fine-tunes distilgpt2 with float32 moments and with 8-bit ones: ours, and two other packages'.

    pip install transformers accelerate bitsandbytes torchao
    python examples/finetune_8_bit.py

Each run is the Hugging Face Trainer's, in a process of its own, from the same start and on the same
batches of Python's language reference. It downloads the model, about 350 MB.
"""

import argparse
import importlib
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

MODEL, CONTEXT = "distilbert/distilgpt2", 64
# A module, its class, and what that takes beside the learning rate and the decay.
OPTIMIZERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "twinstep, float32": ("twinstep.torch", "FusedAdamW", {}),
    "twinstep, int8": ("twinstep.torch", "FusedAdamW", {"moment_dtype": "int8"}),
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit", {}),
    "torchao": ("torchao.optim", "AdamW8bit", {}),
    "torch, fused": ("torch.optim", "AdamW", {"fused": True}),
}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def train(name: str, steps: int, seed: int) -> tuple[float, float, float]:
    """Returns the mean loss of the last 20 steps, the held-out loss, and the peak memory in MB."""
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(dict.fromkeys(topics.values())))["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, CONTEXT)]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    module, kind, options = OPTIMIZERS[name]
    make = getattr(importlib.import_module(module), kind)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            lr_scheduler_type="constant",
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            seed=seed,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[row for index, row in enumerate(rows) if index % 32],
            eval_dataset=rows[::32],
            optimizer_cls_and_kwargs=(make, {"lr": 1e-4, **options}),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history[:steps]]
        return statistics.mean(losses[-20:]), trainer.evaluate()["eval_loss"], peak_bytes() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares 8-bit optimizers on a language model.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    print(f"{'':20}{'training loss':>15}{'held-out loss':>15}{'peak MB':>10}")
    for name in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            training, held_out, peak = process.submit(
                train, name, options.steps, options.seed
            ).result()
        print(f"{name:20}{training:15.4f}{held_out:15.4f}{peak:10,.0f}", flush=True)


if __name__ == "__main__":
    main()
