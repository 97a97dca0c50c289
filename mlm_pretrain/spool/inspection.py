"""The trainer's verdict on shards, without training."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlm_pretrain.common import BadShard, UserError, counted
from mlm_pretrain.spool import format
from mlm_pretrain.spool.arrivals import Arrivals
from mlm_pretrain.spool.claims import Claims
from mlm_pretrain.spool.reader import Shard
from mlm_pretrain.text.records import Expected

Report = dict[str, Any]

_TOTALS = ("records", "tokens", "labels")
_SUFFIXES = (format.REASON, format.MANIFEST, *filter(None, format.PARTS))


def inspect(path: Path, expected: Expected | None) -> Report:
    return _inspect_spool(path, expected) if path.is_dir() else _inspect_shard(_stem(path), expected)


def describe(report: Report) -> Iterator[str]:
    """A report in words, line by line."""
    for shard in report.get("shards", [report]):
        if shard["ok"]:
            masking = "" if shard["labelled_records"] or shard["labels"] else "; the trainer will mask it"
            yield f"{shard['name']}: ok, {_totals(shard)}, the longest record has {shard['longest']:,}{masking}"
        else:
            yield f"{shard['name']}: bad: {shard['reason']}"
    if "shards" in report:
        yield from report["remarks"]
        ready = counted(sum(shard["ok"] for shard in report["shards"]), "shard")
        yield f"{ready} ready, with {_totals(report)}; {report['claimed']} claimed; {report['quarantined']} quarantined"


def find_stems(path: Path) -> list[Path]:
    """The shards in a folder, or the one that `path` is the stem or a file of. None, for anything else."""
    folder = path if path.is_dir() else path.parent
    names = format.file_names(folder) if folder.is_dir() else set()
    stems = [folder / name for name in format.candidates(names) if format.holds_shelve(folder / name, names)]
    return [stem for stem in stems if path.is_dir() or path in (stem, *(format.part(stem, end) for end in _SUFFIXES))]


def _totals(report: Report) -> str:
    return ", ".join(counted(report[key], key.removesuffix("s")) for key in _TOTALS)


def _stem(path: Path) -> Path:
    stems = [path, *(path.with_name(path.name.removesuffix(end)) for end in _SUFFIXES if path.name[1:].endswith(end))]
    for suffixes in ([format.MANIFEST], [format.DATA, format.INDEX]):
        for stem in stems:
            if any(format.part(stem, suffix).is_file() for suffix in suffixes):
                return stem
    what = "is not part of a shard" if path.exists() else "is not there"
    raise UserError(f"{path} {what}. Give a spool, or a shard's stem or one of its files.")


def _inspect_shard(stem: Path, expected: Expected | None) -> Report:
    try:
        contents = Shard(stem, expected).check()
    except BadShard as error:
        return {"name": stem.name, "ok": False, "reason": str(error)}
    reason = format.part(stem, format.REASON)
    if not expected and stem.absolute().parent.name == format.QUARANTINE and reason.is_file():
        # The shard is whole, so it may have been quarantined for what only a model can tell.
        verdict = reason.read_text(errors="replace").partition("\n")[0].partition(": ")[2]
        return {"name": stem.name, "ok": False, "reason": f"{verdict} (A trainer's verdict; --model checks it again.)"}
    return {"name": stem.name, "ok": True, **dataclasses.asdict(contents)}


def _inspect_spool(spool: Path, expected: Expected | None) -> Report:
    arrivals = Arrivals(spool)
    arrivals.scan()
    shards = [_inspect_shard(spool / name, expected) for name in sorted([*arrivals.ready(), *arrivals.incomplete()])]
    # A shard that a trainer has claimed in the meantime is not bad.
    shards = [shard for shard in shards if shard["ok"] or (spool / (shard["name"] + format.MANIFEST)).exists()]
    return {
        "ok": all(shard["ok"] for shard in shards),
        **{key: sum(shard.get(key, 0) for shard in shards) for key in _TOTALS},
        "claimed": sum(len(claims.numbers()) for claims in Claims.of_all_runs(spool)),
        "quarantined": len(list((spool / format.QUARANTINE).glob(f"*{format.MANIFEST}"))),
        "remarks": arrivals.remarks_on_stray_files(),
        "shards": shards,
    }
