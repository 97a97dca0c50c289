"""Fine-tune one model on labelled examples, and perhaps on model-labelled ones too."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from tqdm import tqdm

from mlm_pretrain.common import UserError, counted, formatting, log
from mlm_pretrain.config.finetune import TuningSettings
from mlm_pretrain.finetuning import loop, plan
from mlm_pretrain.finetuning.encoding import Record, encode
from mlm_pretrain.finetuning.pretrained import Pretrained
from mlm_pretrain.serving import out_of_memory
from mlm_pretrain.tasks.examples import Example
from mlm_pretrain.tasks.scores import Answer, Chances

Guess = tuple[Example, Chances | None]  # A model-labelled example. With its chances, those are learned instead.

_FOR_MEMORY = "Lower --batch-size, free some memory, or use a smaller model or another --device."


class Answerer(Protocol):
    def answers(self, examples: Sequence[Example], *, exact: bool = True) -> list[Answer]: ...
    @property
    def size(self) -> int: ...


class Fitted(NamedTuple):
    network: Any
    tokenizer: Any
    encoded: Mapping[Example, list[Record]] = {}  # such as the test examples, which every seed answers

    def answers(self, examples: Sequence[Example], *, exact: bool = True) -> list[Answer]:
        known = [self.encoded[example] for example in examples if example in self.encoded]
        with out_of_memory.explaining("answering", _FOR_MEMORY):
            records = known if len(known) == len(examples) else encode(examples, self.tokenizer)
            return loop.predict(self.network, records, exact=exact)

    @property
    def size(self) -> int:
        return int(self.network.num_parameters())


class Tuner:
    def __init__(self, model: Pretrained, settings: TuningSettings, device: torch.device) -> None:
        self.model, self.settings, self.device = model, settings, device
        self.lr = settings.lr or plan.default_lr(model.config)
        self._encoded: dict[Example, list[Record]] = {}

    def epochs(self, examples: int) -> int:
        return self.settings.epochs or plan.default_epochs(examples, self.settings.batch_size)

    def check(self, examples: Sequence[Example], flag: str) -> None:
        """Refuse text that the model cannot read, and say how much of it is too long."""
        tokenizer, name, encoded = self.model.tokenizer, self.model.name, self._records(examples)
        frame = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        ids = [token for records in encoded for record in records for token in record.ids if token not in frame]
        if 2 * (unknown := ids.count(tokenizer.unk_token_id)) > len(ids):
            raise UserError(
                f"the vocabulary of {name} lacks most of this text: {unknown / len(ids):.0%} of the tokens of "
                f"{flag} are {tokenizer.unk_token}. Use a model of its language, or check --encoding."
            )
        if cut := sum(records[0].cut for records in encoded):
            limit = tokenizer.model_max_length
            log.warning("%s reads only the first %d tokens of %s in %s", name, limit, counted(cut, "longer text"), flag)

    def fit(
        self, examples: Sequence[Example], seed: int, guesses: Sequence[Guess] = (), deadline: float = math.inf
    ) -> Fitted:
        """`deadline` is by `time.monotonic`."""
        epochs, size, lr = self.epochs(len(examples)), self.settings.batch_size, self.lr
        if guesses:
            repeats, epochs, size, lr = plan.with_guesses(len(examples), len(guesses), epochs, size, lr)
            examples = [*examples] * repeats
        every = [*((example, None) for example in examples), *guesses]
        encoded = zip(self._records([example for example, _ in every]), every, strict=True)
        records = [[one._replace(chances=chances) for one in its] for its, (_, chances) in encoded]
        numbers = plan.plan_steps([example for example, _ in every], epochs, size, seed)
        steps = [[record for number in step for record in records[number]] for step in numbers]
        title = f"{formatting.printable(self.model.name)}, seed {seed + 1}"
        with out_of_memory.explaining(f"fine-tuning {self.model.name}", _FOR_MEMORY):
            network = self.model.with_new_head(seed).to(self.device)
            with tqdm(
                loop.train(network, steps, lr, deadline), title, len(steps), leave=False, unit="step", disable=None
            ) as bar:
                for loss in bar:
                    if not math.isfinite(loss):
                        raise UserError(f"{title}: the loss is no longer finite. Give --lr less than {self.lr:g}.")
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        return Fitted(network, self.model.tokenizer, self._encoded)

    def _records(self, examples: Sequence[Example]) -> list[list[Record]]:
        if new := [example for example in dict.fromkeys(examples) if example not in self._encoded]:
            self._encoded.update(zip(new, encode(new, self.model.tokenizer), strict=True))
        return [self._encoded[example] for example in examples]
