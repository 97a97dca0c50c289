"""`finetune`: train models on a labelled task, and compare their scores. Start with `command.py`."""
