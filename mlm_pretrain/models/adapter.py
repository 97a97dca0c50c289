"""Any model that transformers' AutoModelForMaskedLM builds. Of training, only this file imports transformers."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from mlm_pretrain.common import UserError, cause_of, hub, log
from mlm_pretrain.models.architecture import Architecture, Tensors, Values
from mlm_pretrain.models.batch import Batch
from mlm_pretrain.models.forward import Forward, Network
from mlm_pretrain.models.weights import some
from mlm_pretrain.text.model_kinds import MLM, ModelKind

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers")
_UNFIT = ("reformer",)  # It takes only records whose length is a multiple of its chunks'.
_STUB_LENGTH = 8  # tokens, which even a network that pools them can take
_CHANGEABLE = ("vocab_size", "max_position_embeddings", "pad_token_id", "tie_word_embeddings")
_OUTDATED = ("torch_dtype", "_name_or_path", "transformers_version")  # once it is trained here


@contextmanager
def _transformers() -> Iterator[Any]:
    """Quietly: its advice is for programmers, and what users must know is checked here."""
    import transformers

    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def load_embedding_model(name: str, kind: str = "SentenceTransformer") -> Any:
    """As that class of sentence-transformers, on the CPU and in fp32."""
    source = hub.for_transformers(name)
    with _transformers():
        import sentence_transformers

        try:
            path, options = source.pop("pretrained_model_name_or_path"), {"dtype": torch.float32}
            return getattr(sentence_transformers, kind)(path, **source, device="cpu", model_kwargs=options)
        except Exception as error:  # Each file format and each module raises its own.
            raise UserError(
                f"sentence-transformers cannot load {name} ({cause_of(error)}). Check that its files are whole, "
                "and that it needs no Python code of its own."
            ) from error


class TransformersForward(Forward):
    """transformers' own pass on the padded batch, but for the product with the vocabulary, which is for labels only."""

    name, library = "transformers' forward pass", "transformers"

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        self.network, self.dtype, self.head = network, dtype, network.get_output_embeddings()

    def __call__(self, batch: Batch) -> Tensor:
        return batch.padded_by_length(self._logits)

    def _logits(self, batch: Batch) -> Tensor:
        shape = batch.token_layout.real.shape

        def labelled_only(_: object, inputs: tuple[Tensor]) -> Tensor | None:
            return batch.at_labels(inputs[0])[None] if inputs[0].shape[:2] == shape else None

        with self.head.register_forward_pre_hook(labelled_only) if self.head else nullcontext():
            logits = self._run(self.network, batch).logits
        return batch.at_labels(logits) if logits.shape[:2] == shape else logits[0]  # Some heads use only its weight.

    def encode(self, batch: Batch) -> Tensor:
        body = self.network.base_model
        return batch.padded_by_length(lambda part: part.at_labels(self._run(body, part).last_hidden_state))

    def logits(self, states: Tensor) -> Tensor:
        """transformers has no common name for a head, so the network runs on a stub, with `states` put in after it."""

        def put_states(_: object, inputs: object, output: Any) -> None:
            output.last_hidden_state = states[None]

        stub = torch.zeros(1, _STUB_LENGTH, dtype=torch.long, device=states.device)
        with self._autocast(states), self.network.base_model.register_forward_hook(put_states):
            return self.network(input_ids=stub, return_dict=True).logits[0]

    def _run(self, module: Network, batch: Batch) -> Any:
        layout = batch.token_layout
        ids = layout.pad(batch.ids).masked_fill(~layout.real, self.network.config.pad_token_id)
        with self._autocast(ids):
            return module(input_ids=ids, attention_mask=layout.real.long(), return_dict=True)


@dataclass(frozen=True, kw_only=True)
class Adapted(Architecture):
    """The network is transformers' own, and so are the names of its weights."""

    stated: Values = field(repr=False)  # its config.json. Of the other fields, only the _CHANGEABLE override that.

    reference: ClassVar[type[Forward]] = TransformersForward
    of_any_size: ClassVar[Values] = {}  # what the config of a model that --model names by its size has too
    prefix, parts = "", ()

    @classmethod
    def of(cls, stated: Values, source: object) -> Self:
        """Raises LookupError if transformers has no masked encoder of text of that type."""
        kind = stated["model_type"]
        if {"AutoModel", "AutoModelForMaskedLM"} & set(stated.get("auto_map") or ()):
            raise UserError(
                f"{source} names the model's own Python code, which training never runs. Choose another model, or "
                "remove auto_map if transformers has a class for this one."
            )
        with _transformers() as transformers:
            if kind not in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind in _UNFIT:
                raise LookupError(kind)
            try:
                config = transformers.AutoConfig.for_model(**copy.deepcopy(stated))
            except Exception as error:  # Each config checks its values in its own way.
                raise UserError(f"{source}: transformers refuses it ({cause_of(error)}). Correct it.") from None
        if getattr(config, "is_encoder_decoder", False) or not all(hasattr(config, key) for key in _SIZES):
            raise LookupError(kind)
        if getattr(config, "is_decoder", False):
            raise UserError(f"{source}: a {kind} model with is_decoder = True is not supported. Choose an encoder.")
        values = {key: value for key in (*_SIZES, *_CHANGEABLE) if (value := getattr(config, key, None)) is not None}
        values |= {key: getattr(config, key, 0) for key in ("num_attention_heads", "intermediate_size")}
        return cls(model_type=kind, stated=stated, **values)

    @property
    def kind(self) -> ModelKind:
        return MLM

    def for_transformers(self) -> Values:
        return self._values() | {"architectures": [type(self._outline).__name__]}

    def files(self, network: Network) -> dict[str, Values]:
        return {}

    @property
    def takes_token_types(self) -> bool:
        return "token_type_ids" in inspect.signature(self._outline.forward).parameters

    @property
    def first_position(self) -> int:
        table = getattr(getattr(self._outline.base_model, "embeddings", None), "position_embeddings", None)
        pad = getattr(table, "padding_idx", None)
        return 0 if pad is None else pad + 1

    def build(self, dropout: float | None) -> Network:
        with _transformers() as transformers:
            try:
                return transformers.AutoModelForMaskedLM.from_config(self._config(dropout), trust_remote_code=False)
            except (ImportError, ValueError, KeyError, AssertionError) as error:
                raise UserError(f"transformers cannot build this {self.model_type} model: {cause_of(error)}") from None

    def load(self, tensors: Tensors, dropout: float | None, source: str) -> tuple[Self, Network, set[str]]:
        """Only the head's weights may be missing, and are named. A head with weights of its own is untied."""
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "dtype": torch.float32}
        options["use_kernels"] = False  # Or it fetches code from the hub, and runs it.
        with _transformers():
            network, report = type(self._outline).from_pretrained(
                None, config=self._config(dropout), state_dict=dict(tensors), **options
            )
        prefix, remedy = f"{network.base_model_prefix}.", "Check that the weights and the config belong to one model."
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise UserError(f"{source}: {name} has shape {(*found,)}, but the config asks for {(*wanted,)}. {remedy}")
        missing = sorted(name for name in report["missing_keys"] if ".pooler." not in name)
        if lacking := [name for name in missing if name.startswith(prefix)]:
            raise UserError(f"{source} has no weights for {some(lacking)}, which would stay random. {remedy}")
        if self.tie_word_embeddings and _is_tied(self._outline) and not _is_tied(network):
            return replace(self, tie_word_embeddings=False).load(tensors, dropout, source)

        for name, parameter in network.named_parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)  # It may be a mapped file.
            parameter.requires_grad_(self._outline.get_parameter(name).requires_grad)  # Loading thaws fixed tables.
        unused = {name.removeprefix(prefix): tensors[name] for name in report["unexpected_keys"] if name in tensors}
        parts = tuple(f"{name}." for name, _ in network.base_model.named_children() if name != "pooler")
        if left := sorted(name for name in unused if name.startswith(parts) and not name.endswith("_ids")):
            log.warning("%s: the config has no place for %s, which training leaves out.", source, some(left))
        # It is never trained here, but fine-tuning expects to find it in the checkpoint.
        network.pooler_weights = {prefix + name: unused[name].float() for name in unused if name.startswith("pooler.")}
        return self, network, set(missing)

    def saved_tensors(self, network: Network) -> Tensors:
        state = network.state_dict(keep_vars=True)
        tied = {name for name, source in network.all_tied_weights_keys.items() if state[name] is state[source]}
        return {name: state[name].detach() for name in state if name not in tied} | getattr(
            network, "pooler_weights", {}
        )

    def keep_fewer_activations(self, network: Network) -> None:
        if not network.supports_gradient_checkpointing:
            raise UserError(f"transformers has no --activation-checkpointing for {self.model_type}. Leave it out.")
        super().keep_fewer_activations(network)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Its new name is not in every 5.x.
            network.gradient_checkpointing_enable({"use_reentrant": False})
        network.disable_input_require_grads()  # Or frozen layers would still get a backward pass.

    def _values(self) -> Values:
        kept = {key: value for key, value in self.stated.items() if key not in _OUTDATED}
        return kept | {key: getattr(self, key) for key in _CHANGEABLE} | {"dtype": "float32"}

    def _config(self, dropout: float | None) -> Any:
        with _transformers() as transformers:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(self._values()))
        if dropout is not None:
            rates = [key for key, value in vars(config).items() if "dropout" in key and type(value) in (int, float)]
            config.update(dict.fromkeys(rates, dropout))
        return config

    @cached_property
    def _outline(self) -> Network:
        """A network without memory."""
        with torch.device("meta"):
            return self.build(None)


def _is_tied(network: Network) -> bool:
    head = network.get_output_embeddings()
    return head is not None and head.weight is network.get_input_embeddings().weight
