"""Fine-tunes a small language model with LoRA on four kinds of text, in `BalancedTrainer`.

The texts come with Python: source code, the reference manual, the licence and code-page tables. The
model is downloaded from the Hugging Face Hub. Needs `pip install ".[language]"`.
"""

import argparse
import random
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import transformers
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model

import robgrad_fast as rf
from robgrad_fast.integrations.transformers import BalancedTrainer

DOMAINS = ("code", "manual", "licence", "tables")
TOKENS, BATCH, HELD_OUT = 24, 8, 16  # the last for each domain
CHARACTERS = 60_000  # of each text

Example = dict[str, Any]


def read_texts() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))

    def read(pattern: str) -> str:
        return "".join(path.read_text("utf-8") for path in sorted(library.glob(pattern)))

    code, tables = read("asyncio/*.py"), read("encodings/iso8859*.py")
    # Windows keeps the licence one folder higher.
    return [code, "".join(topics.values()), read("LICENSE.txt") or read("../LICENSE.txt"), tables]


def make_examples(tokenizer: Any, count: int) -> tuple[list[Example], list[Example]]:
    """`count` to train on, drawn equally from the domains, and others to test on."""
    training, test = [], []
    for domain, text in zip(DOMAINS, read_texts(), strict=True):
        ids = tokenizer(" ".join(text.split())[:CHARACTERS], verbose=False).input_ids
        windows = {tuple(ids[n : n + TOKENS]) for n in range(0, len(ids) - TOKENS, TOKENS)}
        examples = [{"input_ids": x, "labels": x, "domain": domain} for x in sorted(windows)]
        random.shuffle(examples)
        test += examples[:HELD_OUT]
        training += random.choices(examples[HELD_OUT:], k=count // len(DOMAINS))
    return training, test


def fine_tune(options: argparse.Namespace, aim: str | None, folder: str) -> dict[str, float]:
    """Without an aim, the stock trainer. Returns each domain's test loss, and the seconds."""
    transformers.set_seed(options.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    training, test = make_examples(tokenizer, options.steps * BATCH)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=2e-3,
        save_strategy="no",
        dataloader_pin_memory=False,
        seed=options.seed,
    )
    if aim is None:
        trainer = transformers.Trainer(model, arguments, train_dataset=training)
    else:
        method = rf.AutoRobGrad(aim)
        trainer = BalancedTrainer(
            model, arguments, train_dataset=training, method=method, task_column="domain"
        )
    seconds = trainer.train().metrics["train_runtime"]
    # Only to have the stock trainer's model evaluated by domain too.
    metrics = BalancedTrainer(model, arguments, tasks=DOMAINS, task_column="domain").evaluate(test)
    return {domain: metrics[f"eval_loss/{domain}"] for domain in DOMAINS} | {"seconds": seconds}


def plot(results: dict[str, dict[str, float]], path: Path) -> None:
    axes = (figure := Figure(figsize=(6, 3.5), layout="constrained")).subplots()
    for place, (name, result) in enumerate(results.items()):
        places = [index + (place - 1) / 4 for index in range(len(DOMAINS))]
        axes.bar(places, [result[domain] for domain in DOMAINS], 1 / 4, label=name)
    axes.set(xticks=range(len(DOMAINS)), xticklabels=DOMAINS, ylabel="test loss per token")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=80, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("language_mixture.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be positive, got {options.steps}")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    aims = {"plain mean": None, 'AutoRobGrad("all")': "all", 'AutoRobGrad("worst")': "worst"}
    with tempfile.TemporaryDirectory() as folder:
        results = {name: fine_tune(options, aim, folder) for name, aim in aims.items()}
    print(f"\n{'test loss':22}" + "".join(f"{name:>9}" for name in (*DOMAINS, "seconds")))
    for name, result in results.items():
        print(f"{name:22}" + "".join(f"{value:9.3f}" for value in result.values()))
    plot(results, options.plot)
    print(f"test losses: {options.plot}")


if __name__ == "__main__":
    main()
