"""`lpp generate`: answer a file of prompts."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import ValidationError

from lpp.commands import openai_batch
from lpp.commands.file_job import FileJob, Result, Rows, extended
from lpp.commands.output import job_files
from lpp.data.files import Row
from lpp.data.records import Prompt
from lpp.engine import ModelSpec
from lpp.engine.hub import revision
from lpp.engine.tokenizer import check_template_args
from lpp.errors import UserError, describe
from lpp.llm import LLM, Output, SamplingParams
from lpp.perception.saved import read_manifest

WINDOW = 4096  # unanswered rows in memory, for the policy to choose from

# Answers depend on these options, so a job resumes only with the same ones.
_ANSWER_OPTIONS = (
    "dtype", "quantization", "max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop",
    "ignore_eos", "system", "template_args",
)  # fmt: skip


def run(args: Namespace) -> int:
    params = _sampling_params(args)
    check_template_args(args.template_args)
    counted = {"length": "cut at the limit"}
    if args.predictor:
        read_manifest(args.predictor)
        counted["unusable"] = "answered with no usable prediction"
    job = FileJob(args.input, args.output, args.column)
    settings = {
        "command": "generate",
        "model": revision(ModelSpec(name=args.model), ignored=job_files(args.output)),
        **{f"--{name.replace('_', '-')}": getattr(args, name) for name in _ANSWER_OPTIONS},
    }
    return job.run(settings, partial(_answer, args, params), counted)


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


def _answer(args: Namespace, params: SamplingParams, rows: Rows) -> Iterator[Result]:
    llm = LLM(
        args.model,
        dtype=args.dtype,
        quantization=args.quantization,
        trust_remote_code=args.trust_remote_code,
        device=args.device,
        kv_tokens=args.kv_tokens,
        max_rows=args.max_rows,
        predictor=args.predictor,
        replicas=args.replicas,
    )
    pending: dict[int, tuple[Row, str | None]] = {}

    def items() -> Iterator[tuple[int, Prompt, SamplingParams]]:
        for index, row in rows:
            try:
                (prompt, own), error = _request(row, args, params, llm), None
            except UserError as fault:
                # An empty prompt comes straight back, so a run of bad rows does not pile up here.
                prompt, own, error = "", params, str(fault)
            pending[index] = row, error
            yield index, prompt, own

    outputs = llm.stream(items(), window=WINDOW, template_args=args.template_args)
    return (_result(output, *pending.pop(output.index), args.model) for output in outputs)


def _request(
    row: Row, args: Namespace, params: SamplingParams, llm: LLM
) -> tuple[Prompt, SamplingParams]:
    if row.error:
        raise UserError(row.error)
    prompt = row.prompt
    if args.system:
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": args.system}, *prompt]
    if row.is_request:
        params, own_args = openai_batch.request_settings(row.fields["body"], params)
        if own_args:
            return llm.engine.tokenizer.encode(prompt, args.template_args | own_args), params
    return prompt, params


def _result(output: Output, row: Row, error: str | None, model: str) -> Result:
    if error:
        output = Output(output.index, "", [], "error", 0, error)
    tokens = len(output.token_ids)
    if row.is_request:
        record = openai_batch.response(row.fields["custom_id"], model, output)
    else:
        added: dict[str, Any] = {
            "response": output.text,
            "num_tokens": tokens,
            "finish_reason": output.finish_reason,
        }
        record = extended(row, added, output.error)
    tags = ["length"] if output.finish_reason == "length" else []
    if output.forecast and not output.forecast.usable:
        tags.append("unusable")
    return Result(output.index, row, record, output.error, tags, tokens)
