"""The `lpp` command. It imports almost nothing until its arguments are parsed."""

import argparse
import codecs
import json
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from lpp.gc_tuning import whole_process

EXPERIMENTS = {
    "train-predictor": "sample response lengths and train a predictor",
    "eval-perception": "score how well predictors perceive length",
    "bench-schedule": "run the scheduling and routing benchmarks",
}
_ROUTERS = (
    "lpp", "preble", "preble_length", "lmetric", "sglang", "least_outstanding", "round_robin",
)  # fmt: skip
_TRUST = "run code that comes with the model"
_ADAPTER = "a peft LoRA adapter, to merge into the model"
_REFUSED, _INTERRUPTED = 2, 130
_STATUS = (
    "Run the same command again to go on after an interruption. Exit status: 0 done, 1 stopped by "
    "a fault such as a full disk, 2 refused, 3 done with rows in error, 130 interrupted."
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)  # one option's name may begin another's

    def error(self, message: str) -> NoReturn:
        self.exit(_REFUSED, f"lpp: error: {message} (see {self.prog} --help)\n")


@whole_process()
def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv and argv[0].replace("_", "-") in EXPERIMENTS:
        import_module("lpp.experiments.main").main(argv[0].replace("-", "_"), argv[1:])
        return 0
    args = _parser().parse_args(argv)

    from lpp.errors import UserError

    logging.basicConfig(format="%(message)s")
    logging.getLogger("lpp").setLevel(logging.INFO)
    try:
        return import_module(f"lpp.commands.{args.command}").run(args)
    except UserError as error:
        print(f"lpp: error: {error}", file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        print("Interrupted; run the same command to go on.", file=sys.stderr)
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lpp", description="Predict how long an LLM's responses will be, and schedule on that."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def file_command(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_STATUS)
        add = command.add_argument
        formats = "a .jsonl, .json, .csv, .tsv, .txt, .parquet or .xlsx file; text may be gzipped"
        add("input", type=Path, help=formats)
        formats = "a .jsonl, .csv, .tsv, .parquet or .xlsx file, in the input's order"
        add("-o", "--output", type=Path, required=True, help=formats)
        either = command.add_mutually_exclusive_group().add_argument
        either("--column", metavar="NAME", help="read the prompts from this column alone")
        either("--template", metavar="TEXT", help="build them from columns: 'Describe {product}'")
        add("--sheet", metavar="NAME", help="of a workbook in which several have prompts")
        add("--encoding", type=_encoding, metavar="NAME", help="of the input (default: detected)")
        add("--trust-remote-code", action="store_true", help=_TRUST)
        return command

    _generate_options(file_command("generate", "answer a file of prompts"))
    predict = file_command("predict", "estimate the length of each prompt's answer")
    predict.add_argument(
        "--predictor", type=Path, required=True, metavar="DIR", help="from lpp train-predictor"
    )
    purpose = "an OpenAI-compatible server, on lpp's engine or in front of your servers"
    _serve_options(commands.add_parser("serve", help=purpose, description=purpose))
    purpose = "show what lpp serve would gain on a log of your own traffic"
    _replay_options(commands.add_parser("replay", help=purpose, description=purpose))
    for name, purpose in EXPERIMENTS.items():
        commands.add_parser(name, help=f"{purpose} (takes Hydra's KEY=VALUE)")

    purpose = "check that this machine runs every fast path rightly, and time a step"
    status = "Exit status: 0 if all is well, and 1 on a fault."
    doctor = commands.add_parser("doctor", help=purpose, description=purpose, epilog=status)
    doctor.add_argument("--model", metavar="NAME", help="also load this hub id or folder")
    _loading_options(doctor.add_argument)
    doctor.add_argument("--trust-remote-code", action="store_true", help=_TRUST)

    purpose = "draw saved results again, or gather several runs into one set of tables"
    add = commands.add_parser("report", help=purpose, description=purpose).add_argument
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a results.json, or a run's or sweep's folder",
    )
    add("-o", "--output", type=Path, metavar="DIR", help="default: the folder of the one RUN")
    add("--publish", metavar="ENTITY", help="also upload a W&B report on these runs, as ENTITY")
    return parser


def _loading_options(add: Callable[..., object]) -> None:
    dtypes = ("auto", "float32", "bfloat16", "float16")
    schemes = ("4bit", "8bit", "w8a8", "llm_int8")
    add("--dtype", choices=dtypes, default="auto", help="default: the device's fastest")
    add("--quantization", choices=schemes, help="8bit is the faster of w8a8 and llm_int8 here")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _generate_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME", help="a hub id or a folder")
    add("--adapter", metavar="DIR", help=_ADAPTER)
    _loading_options(add)

    add = command.add_argument_group("prompts").add_argument
    add("--system", metavar="TEXT", help="a system prompt, for rows that have none")
    add("--raw", action="store_true", help="send the text as it is, with no chat template")
    example = "for the chat template, such as '{\"enable_thinking\": false}'"
    add("--template-args", type=_json_object, default={}, metavar="JSON", help=example)

    add = command.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="default: 1, every token")
    add("--top-k", type=int, default=0, metavar="K", help="default: 0, every token")
    add("--seed", type=int, default=0, metavar="S", help="default: 0")
    add("--stop", action="append", metavar="TEXT", help="end an answer here; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the end-of-sequence token")
    add("-n", type=int, metavar="N", help="samples of each prompt (default: 1)")
    add("--min-p", type=float, metavar="P", help="drop tokens below this share of the likeliest")
    add("--min-tokens", type=int, metavar="N", help="before an answer may end")
    add("--stop-token-ids", type=int, nargs="+", metavar="ID", help="end an answer at these")
    add("--repetition-penalty", type=float, metavar="X", help="default: 1, which is none")
    add("--frequency-penalty", type=float, metavar="X", help="from -2 to 2")
    add("--presence-penalty", type=float, metavar="X", help="from -2 to 2")
    add("--logit-bias", type=_json_object, metavar="JSON", help="such as '{\"42\": -100}'")
    add("--json-schema", type=Path, metavar="FILE", help="that every answer must follow")
    add("--logprobs", type=int, metavar="K", help="of each token, with its K likeliest rivals")
    add("--prompt-logprobs", type=int, metavar="K", help="the same, for the prompt's tokens")

    add = command.add_argument_group("scheduling").add_argument
    add("--predictor", type=Path, metavar="DIR", help="schedule on this predictor's lengths")
    _capacity_options(add)


def _serve_options(command: argparse.ArgumentParser) -> None:
    add = command.add_mutually_exclusive_group(required=True).add_argument
    add("--model", metavar="NAME", help="serve this hub id or folder on lpp's engine")
    add("--upstream", action="append", metavar="URL", help="one of your servers; may be repeated")

    add = command.add_argument_group("with --model").add_argument
    add("--adapter", metavar="DIR", help=_ADAPTER)
    _loading_options(add)
    _capacity_options(add)
    add("--trust-remote-code", action="store_true", help=_TRUST)

    add = command.add_argument_group("with --upstream").add_argument
    add(
        "--slots", type=_count, metavar="N", help="requests that each runs at once (default: asked)"
    )
    add("--upstream-key", metavar="KEY", help="the servers' API key; or set LPP_UPSTREAM_KEY")
    add("--stall", type=_positive, metavar="SECONDS", help="of silence in a stream (default: 120)")

    add = command.add_argument_group("listening").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; any other needs a key")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that clients must send; or set LPP_API_KEY")
    add("--no-api-key", action="store_true", help="let other machines in with no key")

    add = command.add_argument_group("the queue").add_argument
    add("--order", choices=("lpp", "arrival"), default="lpp", help="default: lpp, short ones first")
    add("--router", choices=_ROUTERS, metavar="NAME", help=f"{', '.join(_ROUTERS)} (default: lpp)")
    add("--predictor", type=Path, metavar="DIR", help="default: lengths are learned from traffic")
    add("--state", type=Path, metavar="DIR", help="keep what is learned across restarts")
    add("--log", type=Path, metavar="FILE", help="record prompts, lengths and times, as .jsonl")
    add("--max-queue", type=_count, default=4096, metavar="N", help="waiting requests (4096)")
    add("--max-wait", type=_positive, default=300.0, metavar="SECONDS", help="for a place (300)")


def _replay_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("log", type=Path, metavar="LOG", help="a table of prompts, lengths and perhaps timestamps")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="for the report")
    add("--column", metavar="NAME", help="read the prompts from this column alone")
    add(
        "--slots", type=_count, metavar="N", help="requests that a server runs at once (default: 4)"
    )
    add("--servers", type=_count, metavar="N", help="default: as many as the log names, or 1")
    either = command.add_mutually_exclusive_group().add_argument
    either(
        "--load", type=_positive, metavar="SHARE", help="of capacity (default: the log's, or 0.9)"
    )
    either("--rate", type=_positive, metavar="N", help="the same, in requests a second")
    add("--token-time", type=_positive, metavar="SECONDS", help="default: the log's, or 0.02")
    add("--url", help="also send the prompts to this server, and measure it")


def _capacity_options(add: Callable[..., object]) -> None:
    add("--kv-tokens", type=_count, metavar="N", help="KV cache size (default: from free memory)")
    add("--max-rows", type=_count, metavar="N", help="most rows in a step (default: by device)")
    add("--replicas", type=_count, default=1, metavar="N", help="engines to run at once, on Ray")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"must be one such as cp1252, not {name!r}") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise argparse.ArgumentTypeError(f'must be JSON like {{"name": false}}, not {text!r:.80}')


if __name__ == "__main__":
    sys.exit(main())
