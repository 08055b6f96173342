"""Fine-tunes distilgpt2 on Python's language reference, with torch's AdamW and with twinstep.

    pip install transformers accelerate
    python examples/finetune_gpt2.py

The two runs differ in one line, `fuse(trainer)`. The first downloads the model, about 350 MB.
"""

import argparse
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from twinstep.trainers.transformers import fuse


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimedTrainer(transformers.Trainer):
    """Times whole steps, and their part after the backward pass: norm, clip and Adam."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.times: list[list[float]] = []
        stopwatch = transformers.TrainerCallback()
        stopwatch.on_optimizer_step = lambda *_, **__: self.times[-1].append(now())
        self.add_callback(stopwatch)
        self.remove_callback(transformers.PrinterCallback)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        start = now()
        loss = super().training_step(*args, **kwargs)
        self.times.append([start, now()])
        return loss


def train(options: argparse.Namespace, rows: torch.Tensor, fused: bool) -> tuple[list[str], str]:
    """A line for each step, and one for the times."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            learning_rate=options.learning_rate,
            weight_decay=0.01,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        for weight in model.parameters():  # out of the mapped file, where they may be misaligned
            weight.data = weight.data.clone()
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = TimedTrainer(model, arguments, train_dataset=data)
        if fused:
            fuse(trainer)
        trainer.train()
    log = trainer.state.log_history[: options.steps]
    whole, update = (1000 * statistics.median(t[2] - t[i] for t in trainer.times) for i in (0, 1))
    return (
        [f"{line['loss']:10.4f}{line['grad_norm']:10.4f}" for line in log],
        f"{whole:.0f} ms a step, of which {update:.0f} ms for norm, clip and Adam (medians)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model in two ways.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()))["input_ids"])
    rows = tokens.unfold(0, 64, 64)
    (stock, stock_times), (ours, our_times) = (train(options, rows, f) for f in (False, True))

    print(f"{'':4}{'torch AdamW':>20}{'twinstep':>20}\nstep" + f"{'loss':>10}{'norm':>10}" * 2)
    for step, columns in enumerate(zip(stock, ours, strict=True), 1):
        print(f"{step:4}", *columns, sep="")
    print(f"torch AdamW: {stock_times}\ntwinstep:    {our_times}")


if __name__ == "__main__":
    main()
