"""Builds the paper for `make paper`. The template holds the prose, and takes every number of ours from the topics."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import typst

from factorbench.errors import BadInput
from paper import figures, material
from paper.material import Topic

_HERE = Path(__file__).parent


def build(topics: Mapping[str, Topic | None], root: Path = material.ROOT) -> Path:
    """Write the figures and the paper under `root`.

    A sentence that the bundled data no longer support is an error. One that a user's own run does not support was
    written about other data, so it is left out.
    """
    figures.write(topics, root / "figures")
    data = {name: topic and topic.for_template() for name, topic in topics.items()}
    inputs = {"data": json.dumps(data, allow_nan=False), "references": (_HERE / "references.bib").read_text("utf-8")}
    compile_pdf: Any = typst.compile
    try:
        pdf = compile_pdf(
            (_HERE / "paper.typ").read_bytes(), root=str(root), sys_inputs=inputs, ignore_system_fonts=True
        )
    except typst.TypstError as error:
        raise BadInput(f"paper.typ: {error}") from error
    (out := root / "paper/paper.pdf").parent.mkdir(exist_ok=True)
    out.write_bytes(pdf)
    return out


def main(own_runs: Sequence[Path]) -> None:
    topics = figures.topics(material.runs(own_runs))
    for name, topic in topics.items():
        if topic and topic.run and not topic.run.bundled:
            left_out = [claim for claim, holds in topic.claims.items() if not holds]
            without = f", without the sentences that claim {', '.join(left_out)}" if left_out else ""
            print(f"The topic {name} is from {topic.run.run.path.name}{without}.", file=sys.stderr)
    root = figures.prepare_root(own_runs, topics)
    paper = build(topics, root)
    print(f"The figures are in {root / 'figures'}.", file=sys.stderr)
    print(paper)


if __name__ == "__main__":
    try:
        main(list(map(Path, sys.argv[1:])))
    except BadInput as error:
        sys.exit(f"error: {error}")
