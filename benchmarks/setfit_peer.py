"""SetFit on MODEL, TRAIN and TEST, for few_labels.py. It needs `pip install setfit`, and nothing of ours."""

import json
import sys
import tempfile
import time

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

STEPS = 500  # Its default is every pair of examples, which for 770 of them is 36,000 steps.


def main(name, *paths):
    train, test = map(Dataset.from_json, paths)
    model = SetFitModel.from_pretrained(name, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(output_dir=folder, max_steps=STEPS, save_strategy="no", report_to="none")
        Trainer(model, arguments, train_dataset=train).train()
    began = time.perf_counter()
    answers = model.predict(list(test["text"]))
    seconds, right = time.perf_counter() - began, sum(map(str.__eq__, test["label"], answers))
    print(json.dumps({"accuracy": right / len(test), "texts_a_second": len(test) / seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
