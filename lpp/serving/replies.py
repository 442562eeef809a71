"""OpenAI's answers, as lpp's own engine gives them over HTTP and in batch files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from lpp.engine.messages import Message
from lpp.model.tokenizer import Tokenizer
from lpp.outputs import Output, Sample
from lpp.scheduling.sampling import Logprob, Logprobs
from lpp.serving.protocol import Json, event

_LEAST = -9999.0  # OpenAI's log probability for what JSON has no number for


@dataclass
class Reply:
    """What all the parts of one answer have in common."""

    is_chat: bool
    id: str
    model: str
    created: int
    tokenizer: Tokenizer
    alternatives: int | None = None  # of each token, if log probabilities are asked for
    echo: bool = False  # each answer follows its prompt
    _calls: dict[int, int] = field(default_factory=dict)  # sent so far, for each choice that began
    _offsets: dict[int, int] = field(default_factory=dict)

    def whole(self, outputs: Sequence[Output]) -> Json:
        pairs = [(output, sample) for output in outputs for sample in output.outputs]
        choices = [self._choice(i, *pair) for i, pair in enumerate(pairs)]
        body = self._envelope("chat.completion", choices) | {"usage": usage(outputs)}
        if outputs[0].prompt_logprobs and not self.echo:  # where vLLM has them
            for holder, (output, _) in zip(
                [body] if self.is_chat else choices, pairs, strict=False
            ):
                holder["prompt_logprobs"] = [
                    at and {str(id): lp._asdict() | _value(lp) for id, lp in at.items()}
                    for at in output.prompt_logprobs or ()
                ]
        return body

    def chunk(
        self, index: int, new: Message, tokens: list[int], logprobs: list[Logprobs], reason: Any
    ) -> bytes:
        """It is empty if there is nothing to say."""
        first, sent = index not in self._calls, self._calls.get(index, 0)
        if not (first or reason or logprobs or new != Message()):
            return b""
        self._calls[index] = sent + len(new.tool_calls)
        calls = [{"index": i} | call for i, call in enumerate(new.tool_calls, sent)]
        delta = ({"role": "assistant"} if first else {}) | _message(
            new.content, new.reasoning, calls
        )
        choice = {"index": index, **({"delta": delta} if self.is_chat else {"text": new.content})}
        if logprobs:
            choice["logprobs"] = self._logprobs(index, tokens, logprobs)
        choice["finish_reason"] = _reason(reason, self._calls[index])
        return event(self._envelope("chat.completion.chunk", [choice]))

    def usage_chunk(self, outputs: Sequence[Output]) -> bytes:
        return event(self._envelope("chat.completion.chunk", []) | {"usage": usage(outputs)})

    def _choice(self, index: int, output: Output, sample: Sample) -> Json:
        choice: Json = {"index": index}
        tokens, logprobs = sample.token_ids, list[Any](sample.logprobs or ())
        if self.is_chat:
            content = sample.text or (None if sample.tool_calls else "")
            message = _message(content, sample.reasoning, sample.tool_calls)
            choice["message"] = {"role": "assistant"} | message
        elif self.echo:
            # SentencePiece leaves out the space that a text begins with, and it is needed here.
            decode, prompt = self.tokenizer.decode, output.prompt_token_ids
            space = " " * (len(decode(tokens[:1], midway=True)) - len(decode(tokens[:1])))
            choice["text"] = decode(prompt) + (sample.text and space + sample.text)
            self._offsets[index] = len(decode(prompt)) - len(decode(prompt, midway=True))
            tokens = output.prompt_token_ids + tokens
            logprobs = [*(output.prompt_logprobs or ()), *logprobs]
        else:
            choice["text"] = sample.text
        if self.alternatives is not None:
            choice["logprobs"] = self._logprobs(index, tokens, logprobs)
        return choice | {"finish_reason": _reason(sample.finish_reason, len(sample.tool_calls))}

    def _logprobs(self, index: int, tokens: list[int], logprobs: list[Any]) -> Json:
        if self.is_chat:
            return {
                "content": token_logprobs(self.tokenizer, tokens, logprobs, self.alternatives or 0)
            }
        # Only a prompt's first token has none.
        pairs = list(zip(tokens, logprobs, strict=True))
        texts = [at[id].decoded_token if at else self.tokenizer.token_text(id) for id, at in pairs]
        sizes = (
            0 if self.tokenizer.control_text(id) else len(t)
            for id, t in zip(tokens, texts, strict=True)
        )
        *offsets, self._offsets[index] = accumulate(sizes, initial=self._offsets.get(index, 0))
        return {
            "tokens": texts,
            "token_logprobs": [at and _value(at[id])["logprob"] for id, at in pairs],
            # Of two tokens with one text, the likelier is kept.
            "top_logprobs": [
                at and {lp.decoded_token: _value(lp)["logprob"] for lp in sorted(at.values())}
                for at in logprobs
            ],
            "text_offset": [max(0, offset) for offset in offsets],
        }

    def _envelope(self, chat_object: str, choices: list[Any]) -> Json:
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.id}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }


def token_logprobs(
    tokenizer: Tokenizer, tokens: list[int], logprobs: Sequence[Logprobs], alternatives: int
) -> list[Json]:
    """As a chat completion has them."""

    def entry(id: int, at: Logprobs) -> Json:
        text = at[id].decoded_token
        exact = tokenizer.token_bytes(id) if "\ufffd" in text else text.encode()
        return {"token": text, **_value(at[id]), "bytes": list(exact)}

    def likeliest(at: Logprobs) -> list[Json]:
        return [entry(id, at) for id in sorted(at, key=lambda id: at[id].rank)[:alternatives]]

    pairs = zip(tokens, logprobs, strict=True)
    return [entry(id, at) | {"top_logprobs": likeliest(at)} for id, at in pairs]


def _value(found: Logprob) -> Json:
    return {"logprob": max(_LEAST, found.logprob)}


def _message(content: str | None, reasoning: str, calls: list[Json]) -> Json:
    """Clients know the reasoning by either name."""
    extras = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
    return {"content": content} | {key: value for key, value in extras.items() if value}


def _reason(reason: str | None, calls: int) -> str | None:
    return "tool_calls" if reason == "stop" and calls else reason


def usage(outputs: Sequence[Output]) -> Json:
    read = sum(output.prompt_tokens for output in outputs)
    written = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(o.cached_tokens for o in outputs)},
    }


def batch_result(
    custom_id: Any, model: str, tokenizer: Tokenizer, output: Output, alternatives: int | None
) -> Json:
    """Ids come from the row's place, and there is no time, so a resumed job gives the same line."""
    body = error = None
    if output.error:
        error = {"code": "invalid_request", "message": output.error}
    else:
        body = Reply(True, str(output.index), model, 0, tokenizer, alternatives).whole([output])
        del body["usage"]["prompt_tokens_details"]  # it depends on what ran before
    status = 400 if error else 200
    return {
        "id": f"lpp-{output.index}",
        "custom_id": custom_id,
        "response": {"status_code": status, "request_id": f"lpp-{output.index}", "body": body},
        "error": error,
    }
