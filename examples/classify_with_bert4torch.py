"""Fine-tune a text classifier from a checkpoint, with bert4torch.

    python examples/classify_with_bert4torch.py RUN/latest train.tsv valid.tsv

Each line of the two files is a label, a tab and a text.
"""

import torch
from bert4torch.callbacks import Callback
from bert4torch.models import BaseModel, build_transformer_model
from labelled_texts import read_arguments
from tokenizers import Tokenizer
from torch import nn
from torch.utils.data import DataLoader


class Classifier(BaseModel):
    """The pretrained encoder under a new head."""

    def __init__(self, folder, classes):
        super().__init__()
        # The keyword matters: a folder in the first place gives the model's shape, and no weights.
        self.encoder = build_transformer_model(checkpoint_path=str(folder), with_pool=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(self.encoder.config["hidden_size"], len(classes)))

    def forward(self, ids):
        _, pooled = self.encoder([ids, torch.zeros_like(ids)])
        return self.head(pooled)


class Accuracy(Callback):
    def on_epoch_end(self, global_step, epoch, logs=None):
        batches = DataLoader(task.valid, task.batch_size, collate_fn=collate)
        correct = sum((self.model.predict(ids).argmax(-1) == labels).sum().item() for ids, labels in batches)
        print(f"epoch {epoch + 1}: accuracy {correct / len(task.valid):.1%}")


task = read_arguments(__doc__)
torch.manual_seed(0)
model = Classifier(task.model, task.classes).to(task.device)
# bert4torch's own Tokenizer also works, on the vocab.txt of a BERT. This one serves every family.
tokenizer = Tokenizer.from_file(str(task.model / "tokenizer.json"))
tokenizer.enable_truncation(task.max_length)
tokenizer.enable_padding(pad_id=model.encoder.config["pad_token_id"])


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    ids = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    return torch.tensor(ids, device=task.device), torch.tensor(labels, device=task.device)


model.compile(loss=nn.CrossEntropyLoss(), optimizer=torch.optim.AdamW(model.parameters(), lr=task.lr))
batches = DataLoader(task.train, task.batch_size, shuffle=True, collate_fn=collate)
model.fit(batches, epochs=task.epochs, callbacks=[Accuracy()])

if task.save:
    task.save.mkdir(parents=True, exist_ok=True)
    model.save_weights(str(task.save / "classifier.pt"))
    (task.save / "classes.txt").write_text("".join(f"{name}\n" for name in task.classes), encoding="utf-8")
