"""generate.py's command line: one prompt, a file of prompts, several models, or a chat."""

import shutil
import sys
import textwrap
import time
from itertools import zip_longest
from typing import Any

import torch

from llamalet import cli, generate, hardware, runs
from llamalet.api import LLM, Loading, Messages, open_model
from llamalet.data import records
from llamalet.engine import Reply, check
from llamalet.generate import Sampling

MODEL_HELP = "a model folder, adapter folder or Hub id; by default the newest stage under ./out"


def parse() -> Any:
    parser = cli.Parser(generate.__doc__)
    add = parser.add_argument
    add("--model", type=cli.text, nargs="+", action="extend", help=f"{MODEL_HELP}. Several compare")
    add("--prompt", type=cli.text, help="the text to answer; by default a sample from training")
    add("--prompts", type=cli.text, help="a file with a prompt on each line or row")
    add("--chat", **cli.SWITCH, default=False, help="talk, a line at a time; Ctrl-D ends")
    add("--system", type=cli.text, help="a system turn to put first")
    add("--raw", **cli.SWITCH, default=False, help="continue the text, with no chat template")
    add("--json", **cli.SWITCH, default=False, help="print an object for each reply")
    add("--batch_size", type=cli.count, default=16, help="prompts that are decoded together")
    add("--chat_template_kwargs", type=dict[str, Any], default={}, help="{enable_thinking: false}")
    parser.add_settings(Sampling)
    parser.add_settings(Loading)
    args = parser.parse_args()
    check(Sampling(**cli.given(Sampling, args)))
    ways = [args.prompt is not None, bool(args.prompts), args.chat]
    cli.require(sum(ways) <= 1, "give only one of --prompt, --prompts and --chat")
    cli.require(not (args.chat and args.raw), "--chat needs the chat template, which --raw skips")
    cli.require(not args.chat or len(args.model or []) <= 1, "--chat takes one model")
    return args


def answer(llm: LLM, prompts: list[list[int]], args: Any, live: bool) -> tuple[list[Reply], float]:
    """The replies, and the tokens a second. If `live`, the text is printed as it comes."""
    engine = llm.engine
    sampling = llm.sampling(**cli.given(Sampling, args))
    if not engine.batch_decoder.is_warm:
        cli.note("compiling: up to a minute the first time, then seconds")
        next(engine.stream(prompts, sampling, args.batch_size), None)
    engine.tile()
    started = time.perf_counter()
    replies: dict[Reply, None] = {}
    for reply, text in engine.stream(prompts, sampling, args.batch_size):
        replies[reply] = None
        if live:
            print(cli.printable(text), end="", flush=True)
    speed = sum(len(reply.ids) for reply in replies) / (time.perf_counter() - started)
    if live:
        print(flush=True)
    for reply in replies:
        if reply.finish_reason == "length":
            full = len(reply.tokens) == engine.context
            limit = f"the context of {engine.context} tokens" if full else "--max_new_tokens"
            cli.note(f"[cut short by {limit}]")
    return list(replies), speed


def print_json(reply: Reply, speed: float, **more: Any) -> None:
    result = {"text": reply.text, "ids": reply.ids, "finish_reason": reply.finish_reason}
    cli.print_json(**more, **result, tokens_per_second=speed)


def fit(llm: LLM, messages: Messages, room: int) -> list[int]:
    """A chat's prompt. Old turns, but not the system turn, go until `room` tokens are free."""
    first = int(messages[0]["role"] == "system")
    limit = llm.engine.context - min(room, llm.engine.context // 2)
    while len(ids := llm.encode(messages)) > limit and len(messages) > first + 2:
        del messages[first : first + 2]
    return ids


def chat(llm: LLM, messages: Messages, args: Any) -> None:
    room = llm.sampling(**cli.given(Sampling, args)).max_new_tokens
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if not line.strip():
            continue
        turns = [*messages, {"role": "user", "content": line.strip("\ufeff \r\n")}]
        try:
            (reply,), speed = answer(llm, [fit(llm, turns, room)], args, live=not args.json)
        except cli.UserError as error:  # one line that is too long should not end the conversation
            cli.note(f"error: {error}")
            continue
        if args.json:
            print_json(reply, speed)
        messages = [*turns, {"role": "assistant", "content": reply.text}]


def encode_all(
    llm: LLM, prompts: list[tuple[str, str]], system: Messages, raw: bool
) -> dict[int, list]:
    """By the prompt's number. One that does not fit is named, and the others go on."""
    raw = raw or not llm.tokenizer.has_template
    cli.require(not (raw and system), "--system needs a chat template")
    encoded = {}
    for number, (where, text) in enumerate(prompts):
        try:
            ids = llm.encode(text if raw else [*system, {"role": "user", "content": text}])
            llm.engine.require_room(ids)
            encoded[number] = ids
        except cli.UserError as error:
            cli.require(len(prompts) > 1, f"{where}: {error}")
            cli.note(f"{where}: skipped: {error}")
    return encoded


def side_by_side(cells: list[str]) -> str:
    width = max(20, (shutil.get_terminal_size().columns + 3) // len(cells) - 3)
    columns = []
    for cell in cells:
        paragraphs = cli.printable(cell).split("\n")
        columns.append([line for text in paragraphs for line in textwrap.wrap(text, width) or [""]])
    rows = zip_longest(*columns, fillvalue="")
    return "\n".join(" | ".join(line.ljust(width) for line in row).rstrip() for row in rows)


def main() -> None:
    args = parse()
    hardware.keep_memory()
    if args.get("seed") is not None:  # for an edited sampler that uses torch's random numbers
        torch.manual_seed(args.seed % 2**63)
    names = args.model or [runs.newest()]
    prompts = [("--prompt", args.prompt or "")]
    if args.prompts:
        prompts = records.read_prompts(args.prompts)
        cli.require(prompts, f"{args.prompts} holds no prompt")
    elif args.prompt is None and not args.chat:
        prompts = [("the sample prompt", runs.sample_prompt(names[-1]))]
        cli.note(f"> {prompts[0][1]}")
    system = [{"role": "system", "content": args.system}] if args.system else []
    live = len(prompts) == len(names) == 1 and not args.json

    texts = [["(skipped)"] * len(names) for _ in prompts]
    for column, name in enumerate(names):
        llm = open_model(name, Loading(**cli.given(Loading, args)), True, len(prompts) == 1)
        llm.tokenizer.template_kwargs = args.chat_template_kwargs
        if args.chat:
            return chat(llm, system, args)
        encoded = encode_all(llm, prompts, system, args.raw)
        replies, speed = answer(llm, list(encoded.values()), args, live)
        del llm
        answered = dict(zip(encoded, replies, strict=True))
        for number in range(len(prompts)):
            label = {"model": name, "prompt": prompts[number][1]} if len(names) > 1 else {}
            if number in answered:
                texts[number][column] = answered[number].text
                if args.json:
                    print_json(answered[number], speed, **label)
            elif args.json:  # it keeps its place among the lines
                cli.print_json(**label, text="", ids=[], finish_reason="skipped")

    if len(names) > 1 and not args.json:
        print(side_by_side(names))
        for (_, prompt), row in zip(prompts, texts, strict=True):
            print(f"\n> {cli.printable(prompt)}\n{side_by_side(row)}")
    elif not live and not args.json:
        for (text,) in texts:
            print(cli.printable(text) + "\n")
