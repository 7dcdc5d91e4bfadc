"""SQuAD 1.1's questions on passages, and its F1."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factorbench.errors import BadInput
from factorbench.workloads.contract import Setting
from factorbench.workloads.datasets import layouts, sharding, subwords
from factorbench.workloads.synthetic import Batch

_WORD = re.compile(r"\w+|[^\w\s]")
_LONGEST_ANSWER = 15


@dataclass(frozen=True)
class _Question:
    context: str
    spans: list[tuple[int, int]]
    """Of the context's words."""
    words: list[str]
    answers: list[str]
    first: int
    last: int

    @property
    def passage(self) -> list[str]:
        return [self.context[start:end] for start, end in self.spans]


def _questions(path: Path) -> list[_Question]:
    found, place = [], "the file"
    try:
        for number, article in enumerate(json.loads(path.read_bytes())["data"]):
            place = f"data[{number}]"
            for paragraph in article["paragraphs"]:
                context = paragraph["context"]
                spans = [word.span() for word in _WORD.finditer(context)]
                for each in paragraph["qas"]:
                    place = f"question {each['id']}"
                    start, answers = each["answers"][0]["answer_start"], [answer["text"] for answer in each["answers"]]
                    inside = [
                        at for at, span in enumerate(spans) if span[1] > start and span[0] < start + len(answers[0])
                    ]
                    if not inside:
                        raise ValueError("its answer lies outside its context")
                    found.append(
                        _Question(context, spans, _WORD.findall(each["question"]), answers, inside[0], inside[-1])
                    )
    except (ValueError, KeyError, IndexError, TypeError) as error:
        raise BadInput(f"{path}: {place} is not as SQuAD 1.1 has it ({type(error).__name__}: {error})") from None
    return found


class Squad:
    def __init__(self, setting: Setting, vocabulary: int) -> None:
        self._setting, self._split = setting, layouts.SQUAD.find(str(setting.data))
        self._train, self._held_out = _questions(self._split.train[0]), _questions(self._split.held_out[0])
        # The commonest words of the questions come first, since only the first embeddings are tuned.
        asked = Counter(word for each in self._train for word in each.words)
        read = Counter(word for context in {each.context: 0 for each in self._train} for word in _WORD.findall(context))
        words = list(dict.fromkeys(word for counts in (asked, read) for word, _ in counts.most_common()))
        self._ids = {word: at for at, word in enumerate(words[: vocabulary - 2], 2)}

    def fill_with_glove(self, table: NDArray[np.float32]) -> None:
        for path in self._split.train[1:]:
            for place, line in sharding.lines(path):
                word, _, rest = line.partition(" ")
                if word in self._ids and rest.count(" ") < 300:
                    try:
                        table[self._ids[word]] = np.array(rest.split(" "), np.float32).reshape(300)[: table.shape[1]]
                    except ValueError:
                        raise BadInput(f"{place}: expected a word and 300 numbers") from None

    def _batch(self, questions: Sequence[_Question]) -> Batch:
        def ids(texts: list[list[str]]) -> NDArray[np.int64]:
            rows = [[self._ids.get(word, subwords.UNKNOWN) for word in words] or [subwords.UNKNOWN] for words in texts]
            return subwords.padded(rows, max(map(len, rows)))

        passages = ids([each.passage for each in questions])
        features = np.zeros((*passages.shape, 3), np.float32)
        for at, each in enumerate(questions):
            lowered, counts = {word.lower() for word in each.words}, Counter(word.lower() for word in each.passage)
            features[at, : len(each.spans)] = [
                (word in each.words, word.lower() in lowered, counts[word.lower()] / len(each.spans))
                for word in each.passage
            ]
        return (
            passages,
            features,
            ids([each.words for each in questions]),
            np.array([(q.first, q.last) for q in questions]),
        )

    def batches(self, rank: int) -> Iterator[Batch]:
        for chosen in sharding.indices(len(self._train), self._setting, rank):
            yield self._batch([self._train[at] for at in chosen])

    def f1(self, predict: Callable[..., Any]) -> float:
        from torchmetrics.functional.text import squad

        answers: list[Any] = []
        for group in sharding.grouped(self._held_out, self._setting.batch):
            for each, scores in zip(group, predict(*self._batch(group)[:-1]), strict=True):
                start, end = scores[: len(each.spans)].T
                length = np.arange(len(end)) - np.arange(len(end))[:, None]
                joint = np.where((length >= 0) & (length < _LONGEST_ANSWER), start[:, None] + end, -np.inf)
                first, last = divmod(int(joint.argmax()), len(end))
                answers.append(
                    {
                        "id": str(len(answers)),
                        "prediction_text": each.context[each.spans[first][0] : each.spans[last][1]],
                    }
                )
        truths: list[Any] = [
            {"id": str(at), "answers": {"text": each.answers}} for at, each in enumerate(self._held_out)
        ]
        return float(squad(answers, truths)["f1"]) / 100
