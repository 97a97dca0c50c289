"""What a user would write in place of `train` and `finetune`, for whole_command.py. Each prints lines of JSON."""

import csv
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers


def loop(name, text, out, tokens, precision):
    """Batches of like length and about 4,096 tokens, and the head on labelled positions only."""
    tokenizer, model = (
        kind.from_pretrained(name) for kind in (transformers.AutoTokenizer, transformers.AutoModelForMaskedLM)
    )
    texts = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()]
    rows = sorted(tokenizer(texts, truncation=True, max_length=512, return_overflowing_tokens=True).input_ids, key=len)
    places = itertools.accumulate(map(len, rows))
    batches = [
        [row for _, row in its]
        for _, its in itertools.groupby(zip(places, rows, strict=True), lambda one: one[0] // 4096)
    ]
    mask = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    optimizer, trained = torch.optim.AdamW(model.train().parameters(), 1e-3, fused=True), 0
    while trained < int(tokens):
        batch = mask([{"input_ids": row} for row in random.choice(batches)])
        labels = batch.pop("labels")
        with torch.autocast("cpu", torch.bfloat16, precision == "bf16"):
            logits = model.cls(model.bert(**batch).last_hidden_state[labels >= 0])
        F.cross_entropy(logits.float(), labels[labels >= 0]).backward()
        optimizer.step()
        optimizer.zero_grad()
        trained += batch["attention_mask"].sum().item()
    model.save_pretrained(out)
    print(json.dumps({"tokens": trained}))


def trainer(name, train, test, lr, epochs, batch_size):
    """With the settings of `finetune`, which has no dropout for so small a model."""
    with open(test, newline="") as file:
        parts = (
            [tuple(json.loads(line).values()) for line in Path(train).read_text().splitlines()],
            [*csv.reader(file)][1:],
        )
    tokenizer, labels = transformers.AutoTokenizer.from_pretrained(name), sorted({label for _, label in parts[0]})
    learn_from, score_on = (
        [{**tokenizer(text), "label": labels.index(label)} for text, label in rows] for rows in parts
    )
    options = {"num_labels": len(labels), "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **options)
    settings = {
        "learning_rate": float(lr),
        "num_train_epochs": int(epochs),
        "per_device_train_batch_size": int(batch_size),
    }
    settings |= {"warmup_steps": 0.1, "train_sampling_strategy": "group_by_length", "per_device_eval_batch_size": 128}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, save_strategy="no", logging_strategy="no", use_cpu=True, **settings
        )
        fitted = transformers.Trainer(model, arguments, train_dataset=learn_from, processing_class=tokenizer)
        fitted.remove_callback(transformers.ProgressCallback)
        fitted.train()
        found = fitted.predict(score_on)
    print(json.dumps({"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}))


if __name__ == "__main__":
    {"loop": loop, "trainer": trainer}[sys.argv[1]](*sys.argv[2:])
