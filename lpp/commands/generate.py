"""`lpp generate`: answer a file of prompts."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lpp.commands.file_job import SHORT_OF_MEMORY, FileJob, Result, Rows, extended
from lpp.commands.output import begun_with, job_files
from lpp.commands.sampling_options import SAMPLING, option, sampling_params
from lpp.data.chats import as_chat, with_system
from lpp.data.files import InputRow
from lpp.data.json_text import dumps
from lpp.engine import Engine, ModelSpec
from lpp.errors import UserError
from lpp.llm import LLM, Item, Output, SamplingParams
from lpp.model.chat_template import check_template_args, unchanged
from lpp.model.hub import revision, with_base
from lpp.model.precision import resolved
from lpp.model.spec import Quantization
from lpp.model.tokenizer import Tokenizer
from lpp.outputs import Sample
from lpp.perception.saved import read_manifest
from lpp.serving.replies import batch_result, token_logprobs
from lpp.serving.request_settings import own_settings
from lpp.settings import digest

WINDOW = 4096  # unanswered rows in memory, for the policy to choose from

# Answers depend on these options, so a job resumes only with the same ones.
_ANSWER_OPTIONS = ("dtype", "max_new_tokens", *SAMPLING, "system", "template_args")


def run(args: Namespace) -> int:
    params = sampling_params(args)
    check_template_args(args.template_args)
    if args.raw and (args.system or args.template_args):
        raise UserError("--raw uses no chat template, so it takes no --system or --template-args")
    counted = {"length": "cut at the limit"}
    if args.predictor:
        read_manifest(args.predictor)
        counted["unusable"] = "answered with no usable prediction"
    job, scheme = FileJob(args, args.raw), _scheme(args)
    model = with_base(
        ModelSpec(name=args.model, adapter=args.adapter, trust_remote_code=args.trust_remote_code)
    )
    form = params.structured_outputs
    settings = {
        "command": "generate",
        "model": revision(model, ignored=job_files(args.output)),
        **{option(name): getattr(args, name) for name in _ANSWER_OPTIONS},
        "--quantization": scheme,
        "JSON schema": form and digest(dumps(form.json)),
        "--raw": args.raw or None,
    }
    engine = Engine(model)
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
    options = {
        name: getattr(args, name)
        for name in ("dtype", "quantization", "trust_remote_code", "adapter")
    }
    return resolved(ModelSpec(name=args.model, **options), args.device).quantization


def _answer(
    args: Namespace, params: SamplingParams, scheme: Quantization | None, rows: Rows
) -> Iterator[Result]:
    llm = LLM(
        args.model,
        dtype=args.dtype,
        adapter=args.adapter,
        quantization="llm_int8" if scheme == "8bit" else scheme,
        trust_remote_code=args.trust_remote_code,
        device=args.device,
        kv_tokens=args.kv_tokens,
        max_rows=args.max_rows,
        predictor=args.predictor,
        replicas=args.replicas,
    )
    pending: dict[int, tuple[InputRow, str | None, SamplingParams]] = {}

    def items() -> Iterator[Item]:
        for index, row in rows:
            try:
                item, error = _item(index, row, args, params, llm.engine.tokenizer), None
            except UserError as fault:
                # An empty prompt comes straight back, so a run of bad rows does not pile up here.
                item, error = Item(index, "", params), str(fault)
            pending[index] = row, error, item.params
            yield item

    outputs = llm.stream(items(), window=WINDOW)
    return (
        _result(output, *pending.pop(output.index), args.model, llm.engine.tokenizer)
        for output in outputs
    )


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
    template_args = args.template_args | own.template_args
    return Item(index, prompt, own.params, template_args, own.draws, tools=own.tools)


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


def _result(
    output: Output,
    row: InputRow,
    error: str | None,
    params: SamplingParams,
    model: str,
    tokenizer: Tokenizer,
) -> Result:
    output = replace(output, error=error) if error else output
    if row.is_request:
        record = batch_result(row.fields["custom_id"], model, tokenizer, output, params.logprobs)
    else:
        samples = [_columns(sample, params, tokenizer) for sample in output.outputs]
        added = samples[0] | ({"samples": samples} if params.n > 1 else {})
        if (count := params.prompt_logprobs) is not None:
            scored: Any = (output.prompt_logprobs or [])[1:]
            tokens = output.prompt_token_ids[1 : 1 + len(scored)]
            added["prompt_logprobs"] = token_logprobs(tokenizer, tokens, scored, count)
        record = extended(row, added, output.error)
    tags = ["length"] * any(sample.finish_reason == "length" for sample in output.outputs)
    if output.short_of_memory:
        tags.append(SHORT_OF_MEMORY)
    if output.forecast and not output.forecast.usable:
        tags.append("unusable")
    written = sum(len(sample.token_ids) for sample in output.outputs)
    return Result(output.index, row, record, output.error, tags, written)


def _columns(sample: Sample, params: SamplingParams, tokenizer: Tokenizer) -> dict[str, Any]:
    columns = {
        "response": sample.text,
        "num_tokens": len(sample.token_ids),
        "finish_reason": sample.finish_reason,
    }
    if sample.logprobs is not None:
        columns["logprobs"] = token_logprobs(
            tokenizer, sample.token_ids, sample.logprobs, params.logprobs or 0
        )
    return columns
