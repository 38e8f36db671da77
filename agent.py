"""A ReAct agent: the model thinks, takes one action, reads what came of it, and repeats until it can answer."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

import cli
import files
import loading
import records
import runs
import search
import tools
from decode import Decoder, Sampling
from records import Message
from report import progress
from tools import Tool

Model = Callable[[list[Message]], str]
# A step ends with its first Action line or its Final Answer. Only the model's own text is ever parsed.
STEP = re.compile(
    r"(?ims)^[ \t]*(?:Action:(?P<action>[^\n]*)|Observation:"
    r"|Final Answer:(?P<answer>.*?)(?=^(?:Observation|Thought|Action):|\Z))"
)
CALL = re.compile(r"\s*(\w+)\s*\[(.*)\]\s*")
FORMAT = 'Reply with "Thought: ..." and then either "Action: tool[input]" or "Final Answer: ...".'


class Result(NamedTuple):
    answer: str | None
    reason: str  # "final answer", "step limit", "time limit" or "repeated action"
    messages: list[Message]


def instructions(toolbox: list[Tool]) -> str:
    described = [f"{tool.__name__}: {' '.join((tool.__doc__ or '').split())}" for tool in toolbox]
    return "\n".join([FORMAT, "Tools:", *(described or ["none"])])


def act(action: str | None, toolbox: list[Tool]) -> str:
    """What the model is told about its action, whether it worked or not."""
    by_name = {tool.__name__.lower(): tool for tool in toolbox}
    if not (call := CALL.fullmatch(action or "")):
        return f"Error: {FORMAT}"
    if call[1].lower() not in by_name:
        return f"Error: there is no tool {call[1]}. The tools are: {', '.join(by_name) or 'none'}."
    try:
        return str(by_name[call[1].lower()](call[2].strip()))
    except Exception as error:  # whatever a tool raises, the model may recover from
        return f"Error: {str(error) or type(error).__name__}"


def run(
    question: str,
    model: Model,
    toolbox: list[Tool],
    max_steps: int = 6,
    max_seconds: float = 120,
    max_observation: int = 4000,
    show: Callable[[str], None] = cli.note,
) -> Result:
    messages = [{"role": "system", "content": instructions(toolbox)}, {"role": "user", "content": question}]
    deadline, taken = time.monotonic() + max_seconds, set()
    for _ in range(max_steps):
        text = model(messages)
        step = STEP.search(text)
        text = text[: step.end() if step else None].removesuffix("Observation:").strip()
        messages.append({"role": "assistant", "content": text})
        show(text)
        if step and step["answer"] is not None:
            return Result(step["answer"].strip(), "final answer", messages)
        action = step["action"] if step else None
        if (attempt := (action or text).strip()) in taken:
            return Result(None, "repeated action", messages)
        taken.add(attempt)
        messages.append({"role": "user", "content": f"Observation: {act(action, toolbox)[:max_observation]}"})
        show(messages[-1]["content"])
        if time.monotonic() >= deadline:
            return Result(None, "time limit", messages)
    return Result(None, "step limit", messages)


def local_model(decoder: Decoder, max_new_tokens: int = 128) -> Model:
    """Greedy, and stopped after one action. The decoder's cache carries over from step to step."""

    def reply(messages: list[Message]) -> str:
        room = decoder.context - min(max_new_tokens, decoder.context // 4)
        while len(prompt := decoder.tokenizer.prompt(messages)) > room and len(messages) > 2:
            longest = max(messages[2:], key=lambda message: len(message["content"]))
            if len(longest["content"]) > 80:
                longest["content"] = longest["content"][: len(longest["content"]) * 3 // 4]
            else:
                del messages[2:4]
        for so_far, _ in decoder.stream([prompt], Sampling(temperature=0, max_new_tokens=max_new_tokens)):
            if (step := STEP.search(so_far.text)) and step.end() < len(so_far.text):
                break
        return so_far.text

    return reply


def main() -> None:
    parser = cli.Parser(__doc__)
    loading.add_flags(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--question", type=cli.text, help="what to ask")
    source.add_argument("--quiz", help="a file of questions and answers: prints the share answered right")
    parser.add_argument("--docs", help="a folder or corpus for the search tool")
    parser.add_argument("--tools", **cli.SWITCH, default=True, help="false takes them all away, as a control")
    parser.add_argument("--max_steps", type=cli.count, default=6, help="the most replies from the model")
    parser.add_argument("--max_seconds", type=float, default=120, help="no new step starts after this long")
    parser.add_argument("--json", action="store_true", help="print an object for each question")
    args = parser.parse_args()
    toolbox: list[Tool] = [tools.calculator]
    if args.docs:
        toolbox.append(tools.file_search(search.Index(search.read(args.docs))))
    rows = [row for path in files.expand(args.quiz) for row in records.read(path, "chat") if row.prompt]
    cli.require(rows or not args.quiz, f"{args.quiz} holds no questions")
    model = local_model(Decoder(*loading.load(args.model or runs.newest(), args)))

    def ask(question: str, show: Callable[[str], None]) -> str:
        result = run(question, model, toolbox if args.tools else [], args.max_steps, args.max_seconds, show=show)
        if args.json:
            cli.print_json(question=question, answer=result.answer, reason=result.reason)
        return f"No answer: {result.reason}" if result.answer is None else result.answer

    if rows:
        right = [row.accepts(ask(row.prompt[-1]["content"], lambda _: None)) for row in progress(rows, "quiz")]
        cli.print_json(rows=len(rows), accuracy=sum(right) / len(rows))
    elif (answer := ask(args.question, cli.note)) and not args.json:
        print(answer)


if __name__ == "__main__":
    cli.run(main)
