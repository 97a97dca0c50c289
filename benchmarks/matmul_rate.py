"""The best rate of large matrix products, with the trainer's settings. The arguments are a device and a precision."""

import json
import sys
import time

import torch

from mlm_pretrain.hardware.device import PRECISIONS, choose_device, describe, tune


def best_rate(device, dtype, size):
    a, b, product = torch.randn(3, size, size, device=device).to(dtype)
    seconds, repeats = [], 1 if device.type == "cpu" else 10
    for _ in range(12):
        started = time.perf_counter()
        for _ in range(repeats):
            torch.mm(a, b, out=product)
        product[0, 0].item()
        seconds.append((time.perf_counter() - started) / repeats)
    return 2 * size**3 / min(seconds)


if __name__ == "__main__":
    device = choose_device(sys.argv[1])
    tune(device)
    sizes = (768, 1024, 1536) if device.type == "cpu" else (4096, 8192)
    rate = max(best_rate(device, PRECISIONS[sys.argv[2]], size) for size in sizes)
    print(json.dumps({"flops": rate, "device": f"{describe(device)}, torch {torch.__version__}"}))
