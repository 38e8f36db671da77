"""Writes the built-in files. Any command that is given a missing data/builtin/NAME.jsonl calls this."""

import json
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import files
from cli import note, require
from data import stories, traces

# For each file: what makes its rows, and how many. Names that end in _val or begin with quiz are held out.
FILES: dict[str, tuple[Callable[[random.Random, bool], Iterator[stories.Row]], int]] = {
    "stories": (stories.documents, 20000),
    "stories_val": (stories.documents, 200),
    "chats": (stories.chats, 6000),
    "chats_val": (stories.chats, 200),
    "pairs": (stories.pairs, 2000),
    "pairs_val": (stories.question_pairs, 200),
    "quiz": (stories.quiz, 500),
    "quiz_no_story": (partial(stories.quiz, with_story=False), 500),
    "agent_texts": (traces.texts, 30000),
    "agent_texts_val": (traces.texts, 200),
    "agent_traces": (traces.traces, 16000),
    "agent_traces_val": (traces.traces, 200),
    "quiz_agent": (traces.quiz, 200),
    "quiz_atlas": (traces.quiz_documents, 100),
}


def write(path: Path) -> None:
    require(
        path.stem in FILES and path.suffix == ".jsonl", f"there is no {path}; built in are {', '.join(FILES)} (.jsonl)"
    )
    make, count = FILES[path.stem]
    rows = make(
        random.Random(path.stem.removesuffix("_no_story")), path.stem.endswith("_val") or path.stem.startswith("quiz")
    )
    files.write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in islice(rows, count)))
    note(f"generated {path}")
