"""`export --onnx`: write a model's graph, and check in ONNX Runtime that it computes what torch does."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from mlm_pretrain.common import UserError, cause_of
from mlm_pretrain.serving.embedding import EmbeddingModel
from mlm_pretrain.serving.loading import load, set_up_transformers

FILE = "model.onnx"
_TOLERANCE = 1e-3  # of the largest value
_LARGEST_FILE = 2**31 - 2**26  # Beyond this, the weights go into a file of their own.


class _Graph(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.network, vectors = model.network, getattr(model, "vectors", None)
        self.pooling, self.has_head = vectors and vectors.pooling, not isinstance(model, EmbeddingModel)
        self.outputs = ["logits"] * self.has_head + ["last_hidden_state", "sentence_embedding"] * bool(vectors)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> list[Tensor]:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        if not self.pooling:
            return [self.network(**inputs).logits]
        result = (
            self.network(**inputs, output_hidden_states=True) if self.has_head else self.network.base_model(**inputs)
        )
        states = result.hidden_states[-1] if self.has_head else result.last_hidden_state
        return [*([result.logits] if self.has_head else []), states, self.pooling(states, attention_mask)]


def write_onnx(folder: Path, name: str) -> None:
    """Beside the model in `folder`, which the user calls `name`."""
    set_up_transformers(progress_bars=False)
    model = load(str(folder), folder, torch.device("cpu"), trust_remote_code=False)
    if model.kind == "causal":
        raise UserError(f"--onnx is for encoders, and {name} is causal. Leave it out.")
    graph, names = _Graph(model).eval(), [*model.tokenizer("a", return_attention_mask=True)]
    expected = [
        (inputs := _inputs(model, names, *shape), torch.no_grad()(graph)(**inputs))
        for shape in ((1, 3), (5, 17), (2, 160))
    ]
    model.network.set_attn_implementation("eager")
    size = sum(weights.nbytes for weights in graph.parameters())
    try:
        _export(graph, _inputs(model, names, 3, 9), folder / FILE, is_large=size > _LARGEST_FILE)
        session = onnxruntime.InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])
        found = [session.run(None, {key: value.numpy() for key, value in inputs.items()}) for inputs, _ in expected]
    except Exception as error:  # Each family can meet its own limit of the exporter.
        raise UserError(f"{name} cannot be written as ONNX ({cause_of(error)}). Export it without --onnx.") from error
    for (inputs, exact), outputs in zip(expected, found, strict=True):
        for output, ours, theirs in zip(graph.outputs, exact, outputs, strict=True):
            real = inputs["attention_mask"].bool().numpy() if ours.ndim == 3 else ...
            distance = np.abs(ours.numpy() - theirs)[real].max()
            if not distance <= _TOLERANCE * max(1, ours.numpy()[real].max()):
                raise UserError(
                    f"in ONNX Runtime, the {output} of {name} differ from torch's by {distance:.2g}. "
                    "Export it without --onnx."
                )


def _inputs(model: Any, names: list[str], texts: int, length: int) -> dict[str, Tensor]:
    """Random tokens. All but the first text are padded."""
    rng, shape = np.random.default_rng(length), (texts, min(length, model.context))
    real = np.arange(shape[1]) < shape[1] - np.arange(texts)[:, None] * shape[1] // (texts + 1)
    ids = np.where(real, rng.integers(model.tokenizer.vocab_size, size=shape), model.tokenizer.pad_token_id or 0)
    types = rng.integers(max(1, getattr(model.network.config, "type_vocab_size", 1)), size=shape)
    every = {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": types}
    return {name: torch.from_numpy(values) for name, values in every.items() if name in names}


def _export(graph: _Graph, inputs: dict[str, Tensor], path: Path, *, is_large: bool) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # Its advice is for programmers.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=[*inputs],
            output_names=graph.outputs,
            dynamic_shapes=[{0: "batch", 1: "length"}] * len(inputs),
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They are Python's stack traces, with this machine's paths.
    program.save(path, external_data=is_large)
