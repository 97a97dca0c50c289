"""Stand-ins for a driver and its cards."""

import torch

A100, V100 = "NVIDIA A100, 535.183.01, 8.0", "Tesla V100, 580.65.06, 7.0"
CUDA_IS_FULL = "CUDA out of memory. Tried to allocate 2.00 GiB."


def listing(*cards):
    return "\n".join(f"echo '{card}'" for card in cards)


def pretend_card(monkeypatch, capability, name="Tesla V100"):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def fill_the_gpu(*_, **__):
    raise torch.OutOfMemoryError(CUDA_IS_FULL)


def fill_the_machine(*_, **__):
    torch.empty(1 << 55)
