"""The sampling options of `lpp generate`."""

import json
from argparse import Namespace
from pathlib import Path

from lpp.errors import UserError
from lpp.scheduling.sampling import SamplingParams, StructuredOutputsParams

SAMPLING = (
    "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "n", "min_p", "min_tokens",
    "stop_token_ids", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias",
    "logprobs", "prompt_logprobs",
)  # fmt: skip


def sampling_params(args: Namespace) -> SamplingParams:
    given = {name: value for name in SAMPLING if (value := getattr(args, name)) is not None}
    try:
        return SamplingParams(
            max_tokens=args.max_new_tokens, structured_outputs=_schema(args.json_schema), **given
        )
    except UserError as error:
        key, cause = str(error).split(":", 1)
        name = key.partition(".")[0].replace("max_tokens", "max_new_tokens")
        raise UserError(f"{option(name)}:{cause}") from None


def option(name: str) -> str:
    return "-n" if name == "n" else f"--{name.replace('_', '-')}"


def _schema(path: Path | None) -> StructuredOutputsParams | None:
    if not path:
        return None
    from lpp.engine.grammar import MAX_CHARACTERS, grammar_of

    try:
        with path.open("rb") as file:
            if len(data := file.read(16 * MAX_CHARACTERS)) == 16 * MAX_CHARACTERS:
                raise UserError(f"a schema may have at most {MAX_CHARACTERS:,} characters")
        if not isinstance(schema := json.loads(data), dict):
            raise UserError("a schema is a JSON object")
        grammar_of(form := StructuredOutputsParams(json=schema))
    except (OSError, ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}" if isinstance(error, json.JSONDecodeError) else error
        raise UserError(f"json_schema: {path}: {cause}") from None
    return form
