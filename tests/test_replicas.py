"""Real replicas on Ray, against a single engine."""

import ipaddress
import os
import signal

import psutil
import pytest

from lpp import LLM
from lpp.cluster.replicas import Replicas
from lpp.data.records import Query
from lpp.engine import Engine, EngineSpec, ModelSpec, answers, make_request
from lpp.errors import UserError
from lpp.experiments.stages.lengths import LengthSampler
from lpp.scheduling import SamplingParams

ray = pytest.importorskip("ray")

SPEC = EngineSpec(device="cpu", kv_tokens=4096, max_rows=4)
OPTIONS = {"dtype": "float32", "device": "cpu", "kv_tokens": 4096, "max_rows": 4}
TEXTS = [f"Question {i}" * (1 + i % 3) for i in range(12)]


def requests():
    """Greedy and sampled, long and short, with an empty prompt and one that is too long."""
    for i in range(48):
        params = SamplingParams(max_tokens=8 + i, temperature=0.8 * (i % 2), seed=1)
        size = {7: 0, 9: 2000}.get(i, 5 + i)
        yield make_request(i, [3 + (i % 3 + 7 * n) % 200 for n in range(size)], params)


def outcomes(done):
    return sorted((r.id, r.response, r.text, r.finish_reason, r.error) for r in done)


@pytest.fixture(scope="module")
def model(tiny_llama):
    return ModelSpec(name=tiny_llama, dtype="float32")


@pytest.fixture(scope="module")
def expected(model):
    return outcomes(answers(Engine(model, SPEC).core(), requests()))


@pytest.fixture(scope="module")
def llm(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        try:
            yield LLM(model.name, replicas=2, **OPTIONS)
        finally:
            ray.shutdown()


@pytest.fixture
def replicas(llm):
    return llm.server


def test_the_api_gives_the_same_outputs_with_replicas(llm, model):
    prompts, params = [*TEXTS, "", [{"role": "user"}]], SamplingParams(max_tokens=20)
    assert llm.generate(prompts, params) == LLM(model.name, **OPTIONS).generate(prompts, params)
    assert "runner" not in vars(llm.engine)  # the driver loads no weights


def test_replicas_stream_and_abort_beside_a_suspended_job(llm):
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    expected = llm.generate(TEXTS, params)
    suspended = llm.stream((i, text, params) for i, text in enumerate(TEXTS))
    first = next(suspended)
    endless = llm.submit("Go on", SamplingParams(max_tokens=900, ignore_eos=True))
    next(iter(endless))
    endless.cancel()
    assert endless.result().finish_reason == "abort"
    assert "".join(delta.text for delta in llm.submit(TEXTS[0], params)) == expected[0].text
    assert sorted([first, *suspended], key=lambda output: output.index) == expected


def test_two_replicas_give_the_single_engines_answers(replicas, expected):
    assert outcomes(answers(replicas.core(), requests())) == expected
    assert outcomes(answers(replicas.core(), requests(), window=3)) == expected


def test_ray_listens_on_loopback_alone_and_runs_no_dashboard(replicas):
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    own = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [s for p in own if p.is_running() for s in p.net_connections()]
    addresses = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_what_cannot_work_is_refused_in_one_line(replicas, model, monkeypatch):
    monkeypatch.setattr("lpp.cluster.replicas._FREE_POLLS", 1)
    with pytest.raises(UserError, match="other work on Ray is holding"):
        Replicas(model, SPEC, 2)
    with pytest.raises(UserError, match="replicas must be a whole number"):
        LLM(model.name, replicas=0)
    with pytest.raises(UserError, match="999 replicas need a GPU each"):
        Replicas(model, EngineSpec(device="cuda"), 999)


def test_a_killed_replicas_requests_go_elsewhere_until_none_is_left(replicas, expected, caplog):
    done, some = [], list(requests())
    for request in some[::2]:  # these go on from what they have streamed
        request.streamed = True
    for request in answers(replicas.core(), some):
        done.append(request)
        if len(done) == 6:
            os.kill(replicas.facts[0].pid, signal.SIGKILL)
    assert outcomes(done) == expected
    assert "Replica 0 has died" in caplog.text
    assert outcomes(answers(replicas.core(), requests())) == expected

    os.kill(replicas.facts[1].pid, signal.SIGKILL)
    with pytest.raises(UserError, match="every replica has died"):
        list(answers(replicas.core(), requests()))


@pytest.mark.slow
def test_stage_1_samples_the_same_lengths_on_replicas(llm, model, monkeypatch, tmp_path):
    def label(replicas):
        monkeypatch.setenv("LPP_CACHE_DIR", str(tmp_path / str(replicas)))
        sampler = LengthSampler(Engine(model, SPEC), max_tokens=60, seed=0, replicas=replicas)
        return sampler.label([Query(text) for text in TEXTS])

    llm.server.close()
    assert label(2) == label(1)
