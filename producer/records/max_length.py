"""How long a record the model can take."""

import re
from collections.abc import Mapping
from typing import Any

from mlm_pretrain.common import log

_KEYS = ("max_position_embeddings", "n_positions", "max_position")
_COUNT_FROM_PADDING = re.compile("roberta|camembert|mpnet|longformer|^ibert|xmod|data2vec|luke")


def warn_of_length(max_length: int, name: str, longest: int | None) -> None:
    if longest and max_length > longest:
        log.warning(
            "--max-length is %d, but %s has positions for %d tokens, so its trainer will quarantine every shard with "
            "a longer record. Give --max-length %d, unless these are for a new model, or for one that "
            "`mlm-pretrain extend --positions` made longer.",
            *(max_length, name, longest, longest),
        )


def longest_record(config: Mapping[str, Any]) -> int | None:
    positions = next((config[key] for key in _KEYS if type(config.get(key)) is int), None)
    offset = config.get("custom_position_ids") == "start_at_padding"
    if positions and (offset or _COUNT_FROM_PADDING.search(str(config.get("model_type")))):
        pad_id = config.get("pad_token_id")
        return int(positions - 1 - (pad_id if type(pad_id) is int else 1))
    return positions
