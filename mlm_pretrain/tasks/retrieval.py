"""A test of retrieval: a folder in BEIR's layout, or a table of queries with their right passages."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlm_pretrain.common import UserError, counted, log
from mlm_pretrain.formats import encodings, pairs
from mlm_pretrain.formats.columns import LABEL_NAMES, USUAL_NAMES, plain
from mlm_pretrain.formats.examples import as_text, table_of
from mlm_pretrain.formats.fields import Row
from mlm_pretrain.formats.loading import BadRow, Part, load, refuse_bad_rows, some
from mlm_pretrain.formats.problems import Unreadable
from mlm_pretrain.formats.rows import Reading
from mlm_pretrain.tasks import labels

_IDS = ("_id", "id")
_JUDGMENT = ("query-id", "corpus-id", "score")
_SPLITS = ("test", "dev")


class Retrieval(NamedTuple):
    queries: list[str]
    documents: list[str]  # Of two with equal scores, the earlier ranks higher.
    judgments: list[dict[int, int]]  # each query's grades by document. One that the corpus lacks is negative.

    def describe(self) -> str:
        return f"{len(self.queries):,} queries on {counted(len(self.documents), 'document')}"

    def sample(self, queries: int, documents: int) -> "Retrieval":
        """At most so many queries, with their judged documents, and others up to that number. Always the same ones."""
        rng = random.Random(0)
        asked = sorted(rng.sample(range(len(self.queries)), min(queries, len(self.queries))))
        judged = {document for query in asked for document in self.judgments[query] if document >= 0}
        others = sorted(set(range(len(self.documents))) - judged)
        kept = sorted([*judged, *rng.sample(others, min(len(others), max(0, documents - len(judged))))])
        places = {document: place for place, document in enumerate(kept)}
        judgments = [{places.get(one, one): grade for one, grade in self.judgments[query].items()} for query in asked]
        return Retrieval([self.queries[query] for query in asked], [self.documents[one] for one in kept], judgments)


def is_beir(path: Path) -> bool:
    return (path / "qrels").is_dir()


def read_retrieval(
    path: Path, fields: str | None = None, encoding: str | None = None, *, may_be_labelled: bool = False
) -> Retrieval | None:
    """None for what is no such test, such as a table with labels if it `may_be_labelled`. `fields` name its columns."""
    reading = Reading(encoding=encodings.checked(encoding))
    if is_beir(path):
        return _of_folder(path, reading)
    if not path.is_file() or (fields and len(pairs.split(fields)) < 2):
        return None
    found: list[list[str]] = []
    for part in load(path, reading, "text", [*pairs.split(fields or ""), *pairs.NAMES, *USUAL_NAMES]):
        if not (may_be_labelled and _has_labels(part.rows, fields)) and (names := _pair_fields(part, fields)):
            bad = part.bad
            for row in part.rows:
                documents = pairs.documents_of(names, lambda *_: None, row)
                found += (pairs.texts_in(one) for one in documents if pairs.is_pair(one))
                if not any(map(pairs.is_pair, documents)):
                    bad.append(BadRow(row.line, row.about(f"it lacks a text in {some(names[:2])}")))
            refuse_bad_rows(part.name, bad)
            log.info("%s: queries from column %r and their passages from %r", part.name, *names[:2])
    return _of_pairs(found) if found else None


def _pair_fields(part: Part, fields: str | None) -> list[str]:
    try:
        return pairs.named_fields(fields, part.rows) if fields else pairs.usual_fields(part.rows[0], lambda: part.rows)
    except Unreadable as error:
        raise UserError(f"{part.name}: {error}".replace("--pair-fields", "--text-field")) from None


def _has_labels(rows: Sequence[Row], fields: str | None) -> bool:
    """A column besides the texts that has a label's name, or whose values repeat as labels do."""
    texts = {*pairs.NAMES, *map(plain, pairs.split(fields or ""))}
    others = {plain(name): values for name, values in table_of(rows).items() if plain(name) not in texts}
    return any(name in LABEL_NAMES or 1 < len({*map(str, its)}) <= len(rows) / 2 for name, its in others.items())


def _of_pairs(found: Sequence[Sequence[str]]) -> Retrieval:
    places = {text: place for place, text in enumerate(dict.fromkeys(text for _, *texts in found for text in texts))}
    judgments = defaultdict[str, dict[int, int]](dict)
    for query, passage, *_ in found:
        judgments[query][places[passage]] = 1
    return Retrieval([*judgments], [*places], [*judgments.values()])


def _of_folder(folder: Path, reading: Reading) -> Retrieval:
    corpus, queries = (_texts(_only(folder, [name]), reading) for name in ("corpus", "queries"))
    places = {name: place for place, name in enumerate(sorted(corpus, reverse=True))}  # as trec_eval breaks ties
    table, absent = _table(path := _only(folder / "qrels", [*_SPLITS, "*"]), reading, _JUDGMENT), dict[str, int]()
    columns = [table[name] for name in _JUDGMENT] if table.keys() >= set(_JUDGMENT) else [*table.values()]
    judgments = defaultdict[str, dict[int, int]](dict)
    try:
        for query, *_, document, grade in zip(*([*map(labels.spelling, cells)] for cells in columns), strict=True):
            place = places[document] if document in places else absent.setdefault(document, -1 - len(absent))
            judgments[query][place] = int(grade)
    except ValueError:
        raise UserError(f"{path} needs a query's id, a document's id and a whole number in each row.") from None
    if unknown := [query for query in judgments if query not in queries]:
        raise UserError(f"{path} has queries that {folder} lacks: {some(unknown)}. Give the files of one collection.")
    if absent:
        log.warning("%s has documents that the corpus lacks, and no model can find: %s", path, some([*absent]))
    return Retrieval([queries[query] for query in judgments], [corpus[name] for name in places], [*judgments.values()])


def _only(folder: Path, stems: Sequence[str]) -> Path:
    found = next(filter(None, (sorted(folder.glob(f"{stem}.*")) for stem in stems)), [])
    if len(found) != 1:
        raise UserError(
            f"{folder} has {counted(len(found), 'file')} where one named {stems[0]} should be. BEIR's layout is "
            "corpus.jsonl, queries.jsonl and qrels/test.tsv."
        )
    return found[0]


def _table(path: Path, reading: Reading, names: Sequence[str]) -> dict[str, list[Any]]:
    parts = load(path, reading, "csv", names)
    for part in parts:
        refuse_bad_rows(part.name, part.bad)
    return {plain(name): cells for name, cells in table_of([row for part in parts for row in part.rows]).items()}


def _texts(path: Path, reading: Reading) -> dict[str, str]:
    """By their ids, each after its title."""
    table = _table(path, reading, (*_IDS, "title", "text"))
    if "text" not in table or not (ids := next((table[name] for name in _IDS if name in table), None)):
        raise UserError(f"{path} needs the fields _id and text, and has {some([*table]) or 'none'}.")
    rows = zip(ids, table.get("title", [""] * len(ids)), table["text"], strict=True)
    return {labels.spelling(name): f"{as_text(title)} {as_text(text)}".strip() for name, title, text in rows}
