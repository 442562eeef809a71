"""`lpp generate`: answer a file of prompts."""

import json
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import ValidationError

from lpp.commands.file_job import SHORT_OF_MEMORY, FileJob, Result, Rows, extended
from lpp.commands.output import begun_with, job_files
from lpp.data.chats import as_chat, with_system
from lpp.data.files import InputRow
from lpp.engine import Engine, ModelSpec
from lpp.errors import UserError, describe
from lpp.llm import LLM, Item, Output, SamplingParams
from lpp.model.chat_template import check_template_args, unchanged
from lpp.model.hub import revision
from lpp.model.precision import resolved
from lpp.model.spec import Quantization
from lpp.model.tokenizer import Tokenizer
from lpp.perception.saved import read_manifest
from lpp.serving.protocol import batch_result
from lpp.serving.request_settings import own_settings

WINDOW = 4096  # unanswered rows in memory, for the policy to choose from

# Answers depend on these options, so a job resumes only with the same ones.
_ANSWER_OPTIONS = (
    "dtype", "max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop",
    "ignore_eos", "system", "template_args",
)  # fmt: skip


def run(args: Namespace) -> int:
    params = _sampling_params(args)
    check_template_args(args.template_args)
    if args.raw and (args.system or args.template_args):
        raise UserError("--raw uses no chat template, so it takes no --system or --template-args")
    counted = {"length": "cut at the limit"}
    if args.predictor:
        read_manifest(args.predictor)
        counted["unusable"] = "answered with no usable prediction"
    job, scheme = FileJob(args, args.raw), _scheme(args)
    settings = {
        "command": "generate",
        "model": revision(ModelSpec(name=args.model), ignored=job_files(args.output)),
        **{f"--{name.replace('_', '-')}": getattr(args, name) for name in _ANSWER_OPTIONS},
        "--quantization": scheme,
        "--raw": args.raw or None,
    }
    engine = Engine(ModelSpec(name=args.model, trust_remote_code=args.trust_remote_code))
    return job.run(
        settings,
        partial(_answer, args, params, scheme),
        counted,
        partial(_stands, args, params, engine),
    )


def _scheme(args: Namespace) -> Quantization | None:
    """The quantization under its stored name. A job goes on in the 8 bits that it began in."""
    if args.quantization == "8bit" and begun_with(args.output).get("--quantization") == "8bit":
        return "8bit"
    options = {name: getattr(args, name) for name in ("dtype", "quantization", "trust_remote_code")}
    return resolved(ModelSpec(name=args.model, **options), args.device).quantization


def _sampling_params(args: Namespace) -> SamplingParams:
    try:
        return SamplingParams(
            max_tokens=args.max_new_tokens,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k,
            seed=args.seed,
            stop=args.stop,
            ignore_eos=args.ignore_eos,
        )
    except ValidationError as error:
        key, cause = describe(error).split(":", 1)
        option = key.partition(".")[0].replace("max_tokens", "max_new_tokens").replace("_", "-")
        raise UserError(f"--{option}:{cause}") from None


def _answer(
    args: Namespace, params: SamplingParams, scheme: Quantization | None, rows: Rows
) -> Iterator[Result]:
    llm = LLM(
        args.model,
        dtype=args.dtype,
        quantization="llm_int8" if scheme == "8bit" else scheme,
        trust_remote_code=args.trust_remote_code,
        device=args.device,
        kv_tokens=args.kv_tokens,
        max_rows=args.max_rows,
        predictor=args.predictor,
        replicas=args.replicas,
    )
    pending: dict[int, tuple[InputRow, str | None]] = {}

    def items() -> Iterator[Item]:
        for index, row in rows:
            try:
                item, error = _item(index, row, args, params, llm.engine.tokenizer), None
            except UserError as fault:
                # An empty prompt comes straight back, so a run of bad rows does not pile up here.
                item, error = Item(index, "", params), str(fault)
            pending[index] = row, error
            yield item

    outputs = llm.stream(items(), window=WINDOW)
    return (_result(output, *pending.pop(output.index), args.model) for output in outputs)


def _item(
    index: int, row: InputRow, args: Namespace, params: SamplingParams, tokenizer: Tokenizer
) -> Item:
    if row.error:
        raise UserError(row.error)
    prompt, own = row.prompt, own_settings(row.settings, params, row.is_request)
    if args.system:
        if isinstance(prompt, str):
            tokenizer.refuse_templated(prompt)
        prompt = with_system(prompt, args.system)
    return Item(index, prompt, own.params, args.template_args | own.template_args, own.draws)


def _stands(
    args: Namespace, params: SamplingParams, engine: Engine, row: InputRow, line: bytes
) -> bool:
    """Whether format 1 gave the model the same tokens and draws, and let it answer in full."""
    tokenizer, record = engine.tokenizer, json.loads(line)
    try:
        item = _item(0, row, args, params, tokenizer)
        tokenizer.encode(item.prompt, item.template_args)
        form = tokenizer.template and tokenizer.template.form(
            as_chat(item.prompt), item.template_args
        )
    except UserError:
        return False
    if row.is_request:
        body = record["response"]["body"]
        record = body["choices"][0] | {"num_tokens": body["usage"]["completion_tokens"]}
    return not (
        form not in (None, unchanged)
        or (item.draws is not None and item.params.temperature)
        or any(map(tokenizer.has_control, item.params.stop))
        or (record["finish_reason"] == "length" and record["num_tokens"] < item.params.max_tokens)
    )


def _result(output: Output, row: InputRow, error: str | None, model: str) -> Result:
    if error:
        output = Output(output.index, "", [], "error", 0, error)
    tokens = len(output.token_ids)
    if row.is_request:
        record = batch_result(row.fields["custom_id"], model, output)
    else:
        added: dict[str, Any] = {
            "response": output.text,
            "num_tokens": tokens,
            "finish_reason": output.finish_reason,
        }
        record = extended(row, added, output.error)
    tags = ["length"] if output.finish_reason == "length" else []
    if output.short_of_memory:
        tags.append(SHORT_OF_MEMORY)
    if output.forecast and not output.forecast.usable:
        tags.append("unusable")
    return Result(output.index, row, record, output.error, tags, tokens)
