"""Modern models' recorded answers, as traffic for a server. They come as text, with no counts."""

import random
from string import ascii_uppercase

from lpp.data.records import Query, Splits
from lpp.data.sources import ARENA_HARD, MMLU_PRO, ZERO_EVAL, load
from lpp.errors import UserError, one_line

LIMIT = 4096  # ZeroEval's answers were cut near here
ANSWERED_BY = {"traffic": "Llama-3.1-8B-Instruct", "arena_hard": "o3-mini"}
_COUNTED_WITH = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MMLU_PRO_ROWS = 3000  # of 12,032, so that one task does not make up most of the mix


def traffic() -> Splits:
    """Multiple-choice questions, school and competition mathematics, and reasoning about code."""
    questions = [row for row in load(MMLU_PRO) if isinstance(row, dict)]
    pairs = [
        (_question(row["question"], row["options"]), row["generated_text"])
        for row in random.Random(0).sample(questions, min(_MMLU_PRO_ROWS, len(questions)))
    ]
    pairs += [
        (row["chat_history"][0], row["output"][0]) for name in ZERO_EVAL for row in load(name)
    ]
    return _shuffled(pairs)


def arena_hard() -> Splits:
    """Open chat: hard prompts that users wrote, with no template to tell their kind by."""
    chats = (row["messages"] for row in load(ARENA_HARD))
    return _shuffled([(chat[0]["content"], chat[-1]["content"]["answer"]) for chat in chats])


def _question(question: str, options: list[str]) -> str:
    lettered = (
        f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)
    )
    return "\n".join([f"Question:\n{question}\nOptions:", *lettered])


def _shuffled(pairs: list[tuple[str, str]]) -> Splits:
    """A third is for training, which leaves enough to score a predictor that learns as it goes."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(hf_hub_download(_COUNTED_WITH, "tokenizer.json"))
    except OSError as error:
        cause = one_line(error)
        raise UserError(
            f"lengths are counted with the tokenizer of {_COUNTED_WITH}: {cause}"
        ) from error
    pairs = list(dict(pairs).items())  # a prompt that is repeated must not be on both sides
    random.Random(0).shuffle(pairs)
    counted = tokenizer.encode_batch_fast([answer for _, answer in pairs], add_special_tokens=False)
    queries = [
        Query(prompt, (min(LIMIT, max(1, len(tokens))),))
        for (prompt, _), tokens in zip(pairs, counted, strict=True)
    ]
    return Splits(queries[: len(queries) // 3], queries[len(queries) // 3 :])
