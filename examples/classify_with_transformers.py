"""Fine-tune a text classifier from a checkpoint, with transformers. `mlm-pretrain finetune` does this and more.

    python examples/classify_with_transformers.py RUN/latest train.tsv valid.tsv

Each line of the two files is a label, a tab and a text.
"""

import torch
from labelled_texts import read_arguments
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

task = read_arguments(__doc__)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(task.model)
model = AutoModelForSequenceClassification.from_pretrained(
    task.model, id2label=dict(enumerate(task.classes)), dtype=torch.float32
).to(task.device)


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    batch = tokenizer(list(texts), padding=True, truncation=True, max_length=task.max_length, return_tensors="pt")
    return batch.to(task.device), torch.tensor(labels, device=task.device)


optimizer = torch.optim.AdamW(model.parameters(), lr=task.lr)
for epoch in range(task.epochs):
    model.train()
    for batch, labels in DataLoader(task.train, task.batch_size, shuffle=True, collate_fn=collate):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        batches = DataLoader(task.valid, task.batch_size, collate_fn=collate)
        correct = sum((model(**batch).logits.argmax(-1) == labels).sum().item() for batch, labels in batches)
    print(f"epoch {epoch + 1}: accuracy {correct / len(task.valid):.1%}")

if task.save:
    model.save_pretrained(task.save)
    tokenizer.save_pretrained(task.save)
