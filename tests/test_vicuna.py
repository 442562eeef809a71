"""`scale=paper` on a tiny model in Vicuna's files, and Vicuna-7B's memory by arithmetic."""

import logging
import os

import pytest
import sentencepiece
import tiny
import torch
from scripts import command, composed
from transformers import AutoConfig, AutoModelForCausalLM

from lpp.data.datasets import VICUNA
from lpp.engine import Engine, ModelSpec
from lpp.experiments.stages.lengths import LengthSampler
from lpp.model.budget import GPU_STEP, divide
from lpp.model.loading import count_parameters
from lpp.perception.activations import micro_batch, saved_bytes
from lpp.perception.lora import Lora
from lpp.perception.lora_paper import PaperLora
from lpp.perception.prompting import MAX_TOKENS

GIB = 2**30
SHAPE = dict(composed("model=vicuna_7b_random").model.random_config)
WEIGHTS, WEIGHTS_4BIT = 2 * 6_738_415_616, 3.9 * GIB
TOKEN_BYTES = 2 * 32 * 4096 * 2  # a key and a value in each layer, in 16 bits


@pytest.fixture
def vicuna(tmp_path, monkeypatch):
    """A folder with the hub's name for it, so that no setting has to change."""
    monkeypatch.chdir(tmp_path)
    return tiny.save_like_vicuna(tmp_path / VICUNA)


def test_prompts_get_the_tokens_that_the_authors_gave_them(vicuna):
    tokenizer = Engine(ModelSpec(**composed("scale=paper").model)).tokenizer
    theirs = (
        "A chat between a curious user and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the user's questions. "
        "USER: Task 7\né ASSISTANT:"
    )
    pieces = sentencepiece.SentencePieceProcessor(str(vicuna / "tokenizer.model"))
    assert tokenizer.encode("Task 7\né") == pieces.encode(theirs, add_bos=True)
    assert pieces.id_to_piece(tokenizer.encode("hi")[1]) == "▁A"
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"]


@pytest.mark.slow
def test_the_whole_of_the_papers_scale(vicuna, paper_files, tmp_path, caplog, monkeypatch):
    sampled, sample = [], LengthSampler._sample
    monkeypatch.setattr(
        LengthSampler, "_sample", lambda s, p: sampled.append(len(p)) or sample(s, p)
    )
    options = ["+exp=ablation", "scale=paper", "max_tokens=12", "data.limit=20", "scale.epochs=1"]
    with caplog.at_level(logging.INFO):
        rows = command("bench_schedule", tmp_path / "out", *options, "experiment.group_sizes=[16]")

    assert {(r["backend"], r["dtype"], r["model"]) for r in rows.values()} == {
        ("live", "float16", VICUNA)
    }
    assert all(row["path"] and row["largest_batch"] for row in rows.values())
    assert rows["paper"]["predictor"] == "lora_paper" and rows["vanilla"]["largest_batch"] == 16
    assert rows["lpp_oracle"]["largest_batch"] == 20 // 4
    # The oracle knows this model's answers, and not the authors' model's.
    assert sampled == [20] and rows["oracle"]["recompute_ratio"] == 0
    said = caplog.text
    assert said.index("This run will") < said.index("Expect about") < said.index("Stage 1")
    assert "train lora_paper, " in said and "answer 20 prompts" in said


@pytest.mark.slow
def test_the_papers_scale_samples_and_trains_its_own_lengths(vicuna, paper_files, tmp_path):
    options = ["scale=paper", "data=alpaca", "max_tokens=12", "predictor=lora", "scale.epochs=1"]
    row = command("train_predictor", tmp_path / "out", *options)["lora"]
    assert row["n"] == 32 and row["unusable"] == 0 and row["dtype"] == "float16"


def test_live_rows_take_the_authors_number_of_prompts():
    assert composed("scale=paper").scale.live_limit == 1024


def test_vicuna_is_not_run_on_a_cpu_unless_that_is_asked_for(
    paper_files, no_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    error = command("bench_schedule", tmp_path, "scale=paper", "model=vicuna_7b_random")
    assert "6.7 billion parameters" in error and "engine.device=cpu" in error


@pytest.mark.slow
def test_a_simulation_reads_with_the_stand_in_model(tiny_llama, paper_files, tmp_path, monkeypatch):
    def no_vicuna(model):
        assert model.name != VICUNA
        return count_parameters(model)

    monkeypatch.setattr("lpp.model.loading.count_parameters", no_vicuna)
    options = ["+exp=ablation", "scale=paper", "backend=simulate"]
    rows = command(
        "bench_schedule", tmp_path / "a", *options, "predictor=probe", f"data.proxy={tiny_llama}"
    )
    assert rows["paper"]["predictor"] == rows["lpp"]["predictor"] == "probe"
    rows = command("bench_schedule", tmp_path / "b", *options)
    assert (rows["paper"]["predictor"], rows["lpp"]["predictor"]) == ("stand_in", "tfidf")


def free(gigabytes, weights):
    """A card has about 7% fewer GiB than its name says, and CUDA takes half of one."""
    return int((0.93 * gigabytes - 0.5) * GIB - weights)


def test_the_shape_has_vicunas_parameters():
    assert 2 * count_parameters(ModelSpec(name="", random_config=SHAPE)) == WEIGHTS


@pytest.mark.parametrize(
    ("gigabytes", "weights", "whole_rows"),
    [
        (16, WEIGHTS, 3),
        (16, WEIGHTS_4BIT, 28),
        (24, WEIGHTS, 25),
        (40, WEIGHTS, 65),
        (80, WEIGHTS, 176),
    ],
)
def test_the_kv_budget(gigabytes, weights, whole_rows):
    room = free(gigabytes, weights)
    budget = divide(room, AutoConfig.for_model(**SHAPE), TOKEN_BYTES, GPU_STEP)
    # What is alive at once: the stream and its norm, then the wide MLP; and the sampler's copies.
    activations = budget.limits.tokens * 2 * (3 * 4096 + 3 * 11008)
    logits = budget.limits.rows * 32000 * (2 + 4 + 4)
    assert (
        budget.kv_tokens + budget.side_tokens
    ) * TOKEN_BYTES + activations + logits < 0.95 * room
    assert budget.side_tokens > MAX_TOKENS + 16
    # At 24 GB: 9.27 GiB are free, 7/8 of that holds 16,609 tokens, and 7/8 of those are the job's.
    assert budget.kv_tokens // (64 + 512) == whole_rows


@pytest.mark.parametrize("kind", [PaperLora, Lora])
def test_training_fits_every_card(kind, monkeypatch):
    with torch.device("meta"):
        shape = SHAPE | {"num_hidden_layers": 1, "vocab_size": 8}
        empty = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**shape), dtype=torch.bfloat16
        )
    monkeypatch.setattr("lpp.model.loading.load_model", lambda *_: empty.to_empty(device="cpu"))
    monkeypatch.setattr("lpp.model.precision.has_own_products", lambda *_: False)  # as on a GPU
    predictor = kind()
    predictor.bind(Engine(ModelSpec(name="")), 512)
    model, ids = predictor.with_lora(0).train(), torch.zeros(1, 8, dtype=torch.long)
    states = model.get_input_embeddings()(ids).requires_grad_()  # as in every layer but the first
    token_bytes = 32 * saved_bytes(model, lambda: model.get_decoder()(inputs_embeds=states)) / 8
    assert 3 * GIB < 2048 * token_bytes < 14 * GIB  # the weights are not counted

    for gigabytes, weights in ((16, WEIGHTS_4BIT), (24, WEIGHTS), (40, WEIGHTS), (80, WEIGHTS)):
        fitted = micro_batch(free(gigabytes, weights), token_bytes, MAX_TOKENS)
        assert not fitted.checkpointing
        assert MAX_TOKENS <= fitted.tokens < 0.7 * free(gigabytes, weights) / token_bytes
    assert micro_batch(free(16, WEIGHTS), token_bytes, MAX_TOKENS) == (MAX_TOKENS, True)
