"""`lpp serve`: an OpenAI-compatible server, on our engine or in front of the user's servers."""

import gc
import os
from argparse import Namespace

import uvloop

from lpp.cluster.dispatcher import ORDERS, ROUTERS
from lpp.errors import UserError
from lpp.perception import load_predictor
from lpp.perception.online import Online
from lpp.perception.saved import read_settings
from lpp.scheduling import ArrivalOrder, Continuous, Gittins
from lpp.serving.fleet import Fleet
from lpp.serving.front import Front, is_loopback
from lpp.serving.lengths import LearnedLengths, Lengths
from lpp.serving.proxy import Proxy
from lpp.serving.server import bound, serve
from lpp.serving.service import Patience, Service
from lpp.serving.traffic_log import TrafficLog
from lpp.serving.upstream import Upstream, address

# Each mode's own options, with the values that they have when they are not given.
_FOR_MODEL = {
    "dtype": "auto", "quantization": None, "device": "auto", "trust_remote_code": False,
    "kv_tokens": None, "max_rows": None, "replicas": 1, "adapter": None,
}  # fmt: skip
_FOR_UPSTREAMS = {"slots": None, "upstream_key": None, "stall": None}
_STALL_S = 120.0
_ALLOCATIONS = 20_000  # between collections of garbage


def run(args: Namespace) -> int:
    _checked_key(args)
    with bound(args.host, args.port) as listener:
        front = front_for(args)
        gc.freeze()  # a full collection would otherwise walk all that was imported, between tokens
        gc.set_threshold(_ALLOCATIONS)
        uvloop.run(serve(front, listener))
    return 0


def front_for(args: Namespace) -> Front:
    _refuse_unused(args)
    key, lengths = _checked_key(args), None
    if not args.predictor or isinstance(read_settings(args.predictor), Online):
        head_start = args.predictor and load_predictor(args.predictor).model  # type: ignore[attr-defined]
        lengths = LearnedLengths(head_start, args.state)
    elif args.state:
        raise UserError(
            "--state is for the predictor that learns online, and --predictor is another"
        )
    traffic = args.log and TrafficLog(args.log)
    patience = Patience(args.max_queue, args.max_wait, args.stall or _STALL_S)
    parts = (_local if args.model else _proxy)(args, patience, lengths)
    return Front(*parts, key, is_loopback(args.host), traffic)


def _checked_key(args: Namespace) -> str | None:
    key = _key(args.api_key, "LPP_API_KEY")
    if key and args.no_api_key:
        raise UserError("--no-api-key was given with a key, from --api-key or LPP_API_KEY")
    if not (key or args.no_api_key or is_loopback(args.host)):
        raise UserError(
            f"other machines could use a server on {args.host or 'every address'}; give --api-key "
            "or LPP_API_KEY, or else --no-api-key"
        )
    return key


def _local(args: Namespace, patience: Patience, lengths: Lengths | None) -> tuple[Service, Lengths]:
    from lpp.llm import LLM, SamplingParams
    from lpp.serving.local import Local

    llm = LLM(
        args.model,
        policy=Continuous(order=Gittins() if args.order == "lpp" else ArrivalOrder()),
        predictor=None if lengths else args.predictor,
        router=ROUTERS[args.router or "lpp"],
        **{name: getattr(args, name) for name in _FOR_MODEL},
    )
    llm.generate([[0] * 8] * args.replicas, SamplingParams(max_tokens=2))  # compiles
    return Local(llm, args.model, patience), lengths or Lengths(llm.forecast, on_arrival=False)


def _proxy(args: Namespace, patience: Patience, lengths: Lengths | None) -> tuple[Service, Lengths]:
    urls, key = list(map(address, args.upstream)), _key(args.upstream_key, "LPP_UPSTREAM_KEY")
    if len(set(urls)) < len(urls):
        raise UserError("--upstream names one server twice")
    if not lengths:
        (predictor := load_predictor(args.predictor)).warm_up()
        lengths = Lengths(lambda chat: predictor.predict([chat])[0])
    upstreams = [Upstream(url, args.slots, key) for url in urls]
    fleet = Fleet(upstreams, ORDERS[args.order], ROUTERS[args.router or "lpp"])
    return Proxy(fleet, patience, pass_keys=not _checked_key(args)), lengths


def _refuse_unused(args: Namespace) -> None:
    others, mode = (_FOR_UPSTREAMS, "--upstream") if args.model else (_FOR_MODEL, "--model")
    for name, default in others.items():
        if getattr(args, name) != default:
            raise UserError(f"--{name.replace('_', '-')} is for {mode}")
    if args.model and args.router and args.replicas == 1:
        raise UserError("--router is for --upstream, or for more than one of --replicas")


def _key(given: str | None, variable: str) -> str | None:
    key = os.environ.get(variable) or None if given is None else given
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise UserError(
            f"a key, as in {variable}, must be printable ASCII, with no space around it"
        )
    return key
