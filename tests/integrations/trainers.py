"""Tiny Hugging Face models and data sets, and a plain loop over the one-process oracle."""

import copy
import sys

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TrainingArguments

import robgrad_fast as rf
from robgrad_fast.integrations.transformers import BalancedTrainer
from tests.balancer.models import Oracle, assert_close

TASKS = ("code", "law", "news")
SIZES = {"vocab_size": 17, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(17)}, "3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )


def causal(**settings):
    config = transformers.LlamaConfig(**SIZES, **IDS, num_hidden_layers=1, **settings)
    return transformers.LlamaForCausalLM(config)


def seq2seq():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=17, **sizes, dropout_rate=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def classifier(labels=3):
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**SIZES, **dropout, num_hidden_layers=1, num_labels=labels)
    return transformers.BertForSequenceClassification(config)


def examples(count, label=None):
    """Of unequal lengths, and in tasks of unequal sizes."""
    rows = []
    for index in range(count):
        tokens = torch.randint(3, 17, (3 + index % 4,)).tolist()
        labels = {"labels": tokens} if label is None else {"label": label(index)}
        rows.append({"input_ids": tokens, **labels, "domain": TASKS[index * index % 7 % 3]})
    return rows


def collator(rows):
    if "labels" in rows[0]:
        return transformers.DataCollatorForSeq2Seq(tokenizer())
    return transformers.DataCollatorWithPadding(tokenizer())


def arguments(folder, kind=TrainingArguments, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": 0.3,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return kind(folder, **defaults | settings)


def build(folder, model, rows, kind=BalancedTrainer, settings=None, **options):
    defaults = {"method": rf.RobGrad(), "task_column": "domain", "data_collator": collator(rows)}
    return kind(
        model, arguments(folder, **settings or {}), train_dataset=rows, **defaults | options
    )


def task_losses(model, rows):
    """The model's own loss on each task's examples."""
    losses = []
    for task in TASKS:
        own = [{k: v for k, v in x.items() if k != "domain"} for x in rows if x["domain"] == task]
        losses.append(model(**collator(rows)(own)).loss if own else None)
    return losses


def plain_loop(model, rows, step_size, clip=None, backward=None):
    """Returns each step's weights."""
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer, history = torch.optim.SGD(params, 0.3), []
    backward = backward or Oracle(params).backward
    for start in range(0, len(rows), step_size):
        optimizer.zero_grad()
        history.append(backward(task_losses(model, rows[start : start + step_size])))
        if clip:
            assert torch.nn.utils.clip_grad_norm_(params, clip) > clip
        optimizer.step()
    return torch.stack(history)


def assert_same_parameters(model, twin, tolerance=2e-6):
    assert_close(list(model.parameters()), list(twin.parameters()), tolerance)


def lagged_softmax():
    """A `backward` with the softmax of the previous step's losses."""
    weights = torch.full((3,), 1 / 3)

    def backward(losses):
        present = torch.tensor([loss is not None for loss in losses])
        values = torch.stack([loss for loss in losses if loss is not None])
        share = weights[present].sum()
        (weights[present] @ values / share).backward()
        used, weights[present] = weights * present / share, share * values.detach().softmax(0)
        return used

    return backward


def check_ranks(folder):
    """Under `torchrun`, with two ranks."""
    from tests.balancer.models import Softmax

    for method, backward in (rf.RobGrad(), None), (Softmax(), lagged_softmax()):
        torch.manual_seed(0)
        model, rows = causal(), examples(24)
        twin, settings = copy.deepcopy(model), {"gradient_accumulation_steps": 2}
        trainer = build(folder, model, rows, settings=settings, method=method)
        trainer.train()
        plain_loop(twin, rows, 16, backward=backward)
        assert_same_parameters(model, twin)
        metrics = trainer.evaluate(rows[:11])
        found = [metrics[f"eval_loss/{task}"] for task in TASKS]
        assert_close(torch.tensor(found), torch.stack(task_losses(twin, rows[:11])), 1e-5)
    print(f"matched on {trainer.args.world_size} ranks")


if __name__ == "__main__":
    check_ranks(sys.argv[1])
